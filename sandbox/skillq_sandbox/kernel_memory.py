"""Measure memory that an execution holds outside the resident sets of its processes."""

import contextlib
import re
from collections.abc import Iterable
from pathlib import Path

_SHARED_ANONYMOUS_MAPPING = re.compile(
    rb"^(\w+)-(\w+) ...s (\w+) \S+ (\d+) +(?:/dev/zero \(deleted\)|\[anon_shmem:.*\])$", re.MULTILINE
)
_PROPORTIONAL_SIZE = re.compile(rb"\nPss: +(\d+)")
_PAGE_TABLE_AND_SWAP_SIZES = re.compile(rb"\nVm(?:PTE|Swap):\s+(\d+)")
_QUEUE_SIZES = re.compile(rb" ([0-9A-F]{8}):([0-9A-F]{8}) ")
# Up to these counts, buffers are small and not worth the time that reading the kernel's tables takes.
_UNCOUNTED_SOCKETS = 8
_UNCOUNTED_UNIX_SOCKETS = 64
_UNIX_SOCKET_BYTES = 208 * 1024  # The kernel's default send buffer.


def measure_unmapped_shared_memory(pids: Iterable[int], max_bytes: int, peak_sizes: dict[bytes, int]) -> int:
    """Return the bytes of shared anonymous memory that no process in `pids` has resident.

    Such pages stay allocated after MADV_DONTNEED, or after the process that wrote them exits. The kernel does not
    report them, so the mappings count at their full size, up to `max_bytes` in total. `peak_sizes` holds the size of
    each by inode from one measurement to the next, because unmapping a part of one frees nothing.
    """
    inodes = set()
    resident_bytes = 0
    for pid in pids:
        if not _SHARED_ANONYMOUS_MAPPING.search(_read_proc_file(pid, "maps")):
            continue
        smaps = _read_proc_file(pid, "smaps")
        for mapping in _SHARED_ANONYMOUS_MAPPING.finditer(smaps):
            start, end, offset = (int(number, 16) for number in mapping.group(1, 2, 3))
            inodes.add(inode := mapping[4])
            peak_sizes[inode] = max(peak_sizes.get(inode, 0), offset + end - start)
            if proportional_size := _PROPORTIONAL_SIZE.search(smaps, mapping.end()):
                resident_bytes += int(proportional_size[1]) * 1024
    return max(min(sum(peak_sizes[inode] for inode in inodes), max_bytes) - resident_bytes, 0)


def measure_page_tables_and_swap(pids: Iterable[int]) -> int:
    """Return the bytes that the processes `pids` hold in page tables and in swap space."""
    statuses = b"".join(_read_proc_file(pid, "status") for pid in pids)
    return sum(map(int, _PAGE_TABLE_AND_SWAP_SIZES.findall(statuses))) * 1024


def measure_socket_buffers(pid: int) -> int:
    """Return the bytes queued on sockets in the network namespace of `pid`.

    The kernel's table of Unix sockets has no queue sizes, so each counts as a full buffer.
    """
    socket_count = re.match(rb"sockets: used (\d+)", _read_proc_file(pid, "net/sockstat"))
    if socket_count is None or int(socket_count[1]) <= _UNCOUNTED_SOCKETS:
        return 0
    unix_count = _read_proc_file(pid, "net/unix").count(b"\n") - 1
    total_bytes = max(unix_count - _UNCOUNTED_UNIX_SOCKETS, 0) * _UNIX_SOCKET_BYTES
    for table in ("tcp", "tcp6", "udp", "udp6"):
        for sent, received in _QUEUE_SIZES.findall(_read_proc_file(pid, f"net/{table}")):
            total_bytes += int(sent, 16) + int(received, 16)
    return total_bytes


def _read_proc_file(pid: int, name: str) -> bytes:
    """Return the content of /proc/`pid`/`name`, or b"" if the process has exited or the kernel lacks the file."""
    with contextlib.suppress(OSError):
        return Path(f"/proc/{pid}/{name}").read_bytes()
    return b""
