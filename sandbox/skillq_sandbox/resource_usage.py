"""Measure a sandbox's process tree from the host, through /proc. The kernel's rlimits count each process separately."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field

from skillq_sandbox import kernel_memory
from skillq_sandbox.constants import MB, THREADS_PER_PROCESS
from skillq_sandbox.models import ResourceLimits, TerminationReason

_TICKS_PER_S = os.sysconf("SC_CLK_TCK")
_PAGE_BYTES = os.sysconf("SC_PAGE_SIZE")
_FIRST_KERNEL_MEASUREMENT = 5  # Reading the kernel's tables would slow down short executions.
# Indexes into the fields of /proc/PID/stat that follow the command name.
_STATE, _MINFLT, _CMINFLT, _UTIME, _STIME, _CUTIME, _CSTIME = 0, 7, 8, 11, 12, 13, 14


@dataclass
class ResourceUsage:
    cpu_s: float = 0
    memory_mb: float = 0
    process_count: int = 0
    thread_count: int = 0
    pids: Sequence[int] = ()
    """For each process, the id of one live thread."""

    def find_exceeded_limit(self, limits: ResourceLimits) -> TerminationReason | None:
        if self.process_count > limits.processes or self.thread_count > limits.processes * THREADS_PER_PROCESS:
            return TerminationReason.PROCESSES
        if self.memory_mb > limits.memory_mb:
            return TerminationReason.MEMORY
        return TerminationReason.CPU if self.cpu_s > limits.cpu_s else None


@dataclass
class MeasurementHistory:
    """The state that is kept between the measurements of one execution."""

    earlier_fault_count: int
    """The page faults of the executions that the sandbox has already finished."""
    measurement_count: int = 0
    mapping_sizes: dict[bytes, int] = field(default_factory=dict)
    """The peak size of each shared anonymous mapping, by inode."""


def measure_process_tree(init_pid: int, limits: ResourceLimits, history: MeasurementHistory) -> ResourceUsage:
    """Return the current usage of the descendants of `init_pid`. CPU time includes all that were ever reaped.

    The slower, more exact memory measurements are made only when they could decide whether `limits` is exceeded.
    """
    usage = ResourceUsage()
    resident_bytes_by_pid: dict[int, int] = {}
    parent_threads: dict[int, str] = {}  # Maps the newest child of each thread to that thread.
    pending_pids = [init_pid]
    fault_count = 0
    while pending_pids:
        pid = pending_pids.pop()
        try:
            stat = _read_stat_fields(pid)
            cpu_ticks = int(stat[_CUTIME]) + int(stat[_CSTIME])
            fault_count += int(stat[_CMINFLT])
            if pid != init_pid:
                cpu_ticks += int(stat[_UTIME]) + int(stat[_STIME])
                fault_count += int(stat[_MINFLT])
            usage.cpu_s += cpu_ticks / _TICKS_PER_S
            thread_ids = os.listdir(f"/proc/{pid}/task")
            if pid != init_pid:
                usage.process_count += 1
                usage.thread_count += len(thread_ids)
                # Memory is read through the last thread, because the main thread reports none once it has exited.
                resident_page_count = int(_read_file(f"/proc/{thread_ids[-1]}/statm").split()[1])
                resident_bytes_by_pid[int(thread_ids[-1])] = resident_page_count * _PAGE_BYTES
            for thread_id in thread_ids:
                if child_pids := list(map(int, _read_file(f"/proc/{pid}/task/{thread_id}/children").split())):
                    pending_pids += child_pids
                    parent_threads[child_pids[-1]] = thread_id
        except (FileNotFoundError, ProcessLookupError, IndexError):
            continue  # The process exited during the measurement.
    usage.pids = list(resident_bytes_by_pid)

    history.measurement_count += 1
    kernel_bytes = 0
    if history.measurement_count >= _FIRST_KERNEL_MEASUREMENT:
        kernel_bytes += kernel_memory.measure_socket_buffers(init_pid)
        kernel_bytes += kernel_memory.measure_page_tables_and_swap(usage.pids)
    total_bytes = kernel_bytes + sum(resident_bytes_by_pid.values())
    if total_bytes > limits.memory_mb * MB and len(usage.pids) > 1:
        # Forked processes share pages, and counting each page only once is slow.
        total_bytes = kernel_bytes + sum(
            _measure_proportional_bytes(pid, resident_bytes, parent_threads.get(pid))
            for pid, resident_bytes in resident_bytes_by_pid.items()
        )
    # Every page of shared memory was allocated by a page fault, which bounds what a sparse mapping holds.
    faulted_bytes = (fault_count - history.earlier_fault_count) * _PAGE_BYTES
    if total_bytes + faulted_bytes > limits.memory_mb * MB:
        total_bytes += kernel_memory.measure_unmapped_shared_memory(usage.pids, faulted_bytes, history.mapping_sizes)
    usage.memory_mb = total_bytes / MB
    return usage


def _measure_proportional_bytes(pid: int, resident_bytes: int, parent_thread: str | None) -> int:
    """Return the proportional set size of `pid`, or `resident_bytes` if reading it is not permitted."""
    try:
        # Between vfork and exec a child uses its suspended parent's memory, and both report all of it.
        is_parent_suspended = parent_thread and _read_stat_fields(parent_thread)[_STATE] == b"D"
        if is_parent_suspended and _read_file(f"/proc/{parent_thread}/statm") == _read_file(f"/proc/{pid}/statm"):
            return 0
        return int(_read_file(f"/proc/{pid}/smaps_rollup").partition(b"Pss:")[2].split()[0]) * 1024
    except PermissionError:
        return resident_bytes
    except (OSError, IndexError):  # The process has exited.
        return 0


def _read_stat_fields(pid: int | str) -> list[bytes]:
    return _read_file(f"/proc/{pid}/stat").rpartition(b")")[2].split()


def _read_file(path: str) -> bytes:
    with open(path, "rb", buffering=0) as file:
        return file.read()
