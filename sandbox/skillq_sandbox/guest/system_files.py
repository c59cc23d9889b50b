"""The /proc and /dev entries of one sandbox."""

import contextlib
import os

from skillq_sandbox.constants import STANDARD_STREAMS
from skillq_sandbox.guest import syscalls

# Aggregate figures that identify no other process. Every other system entry of /proc is masked.
_VISIBLE_PROC_ENTRIES = frozenset({"cpuinfo", "loadavg", "stat", "uptime", "vmstat"})
_MAX_TERMINALS = 16
_DESCRIPTOR_LINK_TARGETS = {
    **{descriptor: f"/job/{name}" for descriptor, name in enumerate(STANDARD_STREAMS)},
    # bash passes `<(...)` as /dev/fd/63, counting downwards. It ignores the failure, which only this link reveals.
    63: "/proc/self/fd/63",
}


def mount_proc(memory_mb: int) -> bool:
    """Mount a /proc whose `meminfo` reports `memory_mb`. Return whether it also shows the sandbox's processes."""
    if not os.path.exists("/proc/self"):
        syscalls.mount_tmpfs("/proc", "size=4k,mode=0755")
        _write_meminfo("/proc/meminfo", memory_mb)
        syscalls.remount_read_only("/proc")
        return False
    syscalls.mount_procfs()  # Over the fork server's, which shows every sandbox.
    syscalls.mount_tmpfs("/job", "size=4k,mode=0755")
    _write_meminfo("/job/meminfo", memory_mb)
    os.mkdir("/job/directory")
    os.mknod("/job/file", 0o444)
    syscalls.remount_read_only("/job")
    for entry in list(os.scandir("/proc")):
        if entry.name == "meminfo":
            syscalls.bind_mount("/job/meminfo", entry.path)
        elif not (entry.name.isdigit() or entry.is_symlink() or entry.name in _VISIBLE_PROC_ENTRIES):
            syscalls.bind_mount("/job/directory" if entry.is_dir() else "/job/file", entry.path)
    syscalls.unmount_lazily("/job")
    return True


def _write_meminfo(path: str, memory_mb: int) -> None:
    sizes_kb = dict.fromkeys(("MemTotal", "MemFree", "MemAvailable"), memory_mb * 1024)
    sizes_kb |= dict.fromkeys(("Buffers", "Cached", "Active", "Inactive", "SwapTotal", "SwapFree", "Shmem", "Slab"), 0)
    with open(path, "w") as file:
        file.writelines(f"{name}: {size_kb} kB\n" for name, size_kb in sizes_kb.items())


def mount_terminals() -> None:
    """Give the sandbox its own pseudo-terminals, unless a security module of the host forbids the mount."""
    with contextlib.suppress(PermissionError):
        syscalls.mount_devpts("/dev/pts", f"newinstance,ptmxmode=0666,max={_MAX_TERMINALS}")


def create_descriptor_links() -> None:
    """Create /dev/fd for an execution that has no /proc/self. Each link records whether it is followed."""
    os.mkdir("/job/fd")
    for descriptor, target in _DESCRIPTOR_LINK_TARGETS.items():
        os.symlink(target, f"/job/fd/{descriptor}")
        os.utime(f"/job/fd/{descriptor}", (0, 0), follow_symlinks=False)


def list_followed_descriptor_links() -> list[int]:
    """Return the descriptors whose link in /dev/fd was followed, which updates the link's access time."""
    descriptors = []
    for descriptor in _DESCRIPTOR_LINK_TARGETS:
        with contextlib.suppress(OSError):  # The program removed the link.
            if os.lstat(f"/job/fd/{descriptor}").st_atime > 0:
                descriptors.append(descriptor)
    return descriptors
