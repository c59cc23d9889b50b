"""Wrappers for the Linux system calls that `os` lacks. Constants have the names of the kernel's headers."""

import ctypes
import fcntl
import os
import signal
import socket
import struct

NOBODY = 65534
"""The uid and gid of sandboxed processes."""

CLONE_NEWNS = 0x00020000
CLONE_NEWIPC = 0x08000000
CLONE_NEWUSER = 0x10000000
CLONE_NEWPID = 0x20000000
CLONE_NEWNET = 0x40000000

_CAP_NET_ADMIN = 12
_CAP_SYS_ADMIN = 21
_LINUX_CAPABILITY_VERSION_3 = 0x20080522

_MS_RDONLY = 1
_MS_NOSUID = 2
_MS_NODEV = 4
_MS_NOEXEC = 8
_MS_REMOUNT = 32
_MS_BIND = 4096
_MNT_DETACH = 2

_SIOCSIFFLAGS = 0x8914
_IFF_UP = 1

_PR_SET_PDEATHSIG = 1
_PR_SET_DUMPABLE = 4
_PR_SET_KEEPCAPS = 8
_PR_SET_SECCOMP = 22
_PR_SET_CHILD_SUBREAPER = 36
_PR_SET_NO_NEW_PRIVS = 38
_SECCOMP_MODE_FILTER = 2
_SECCOMP_SET_MODE_FILTER = 1
_SECCOMP_FILTER_FLAG_NEW_LISTENER = 8
_SECCOMP_FILTER_FLAG_WAIT_KILLABLE_RECV = 32
_BPF_INSTRUCTION_BYTES = 8

_libc = ctypes.CDLL(None, use_errno=True)
_CapabilityHeader = ctypes.c_uint32 * 2
_CapabilitySets = ctypes.c_uint32 * 6


class _FilterProgram(ctypes.Structure):
    """`struct sock_fprog`."""

    _fields_ = (("instruction_count", ctypes.c_ushort), ("instructions", ctypes.c_char_p))


def _call_libc(name: str, *arguments: object) -> None:
    """Call the C function `name`, and raise OSError unless it returns 0."""
    if getattr(_libc, name)(*arguments) != 0:
        error_number = ctypes.get_errno()
        raise OSError(error_number, f"{name}: {os.strerror(error_number)}")


def _call_prctl(option: int, value: int, pointer: object = None) -> None:
    _call_libc("prctl", option, ctypes.c_ulong(value), pointer, None, None)


def set_child_subreaper() -> None:
    """Make this process the parent of its orphaned descendants."""
    _call_prctl(_PR_SET_CHILD_SUBREAPER, 1)


def set_parent_death_signal(signal_number: int) -> None:
    """Have the kernel send `signal_number` to this process when its parent exits."""
    _call_prctl(_PR_SET_PDEATHSIG, signal_number)


def create_sigchld_descriptor() -> int:
    """Return a signalfd that is readable once a child has exited. SIGCHLD stays blocked, also in forked children."""
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGCHLD])
    mask = (ctypes.c_ulong * 16)(1 << (signal.SIGCHLD - 1))
    fd: int = _libc.signalfd(-1, mask, os.O_CLOEXEC)
    return fd


def unshare_namespaces(flags: int) -> None:
    """Enter a new namespace for each CLONE_NEW* flag in `flags`."""
    _call_libc("unshare", flags)


def mount_tmpfs(path: str, options: str) -> None:
    flags = ctypes.c_ulong(_MS_NOSUID | _MS_NODEV)
    _call_libc("mount", b"tmpfs", path.encode(), b"tmpfs", flags, options.encode())


def bind_mount(source: str, path: str) -> None:
    _call_libc("mount", source.encode(), path.encode(), None, ctypes.c_ulong(_MS_BIND), None)


def mount_procfs() -> None:
    """Mount a read-only /proc for this PID namespace, in which a process sees only those that it may trace."""
    flags = ctypes.c_ulong(_MS_RDONLY | _MS_NOSUID | _MS_NODEV | _MS_NOEXEC)
    _call_libc("mount", b"proc", b"/proc", b"proc", flags, b"hidepid=ptraceable")


def mount_devpts(path: str, options: str) -> None:
    flags = ctypes.c_ulong(_MS_NOSUID | _MS_NOEXEC)
    _call_libc("mount", b"devpts", path.encode(), b"devpts", flags, options.encode())


def remount_read_only(path: str) -> None:
    flags = ctypes.c_ulong(_MS_REMOUNT | _MS_BIND | _MS_RDONLY | _MS_NOSUID | _MS_NODEV)
    _call_libc("mount", None, path.encode(), None, flags, None)


def unmount_lazily(path: str) -> None:
    """Detach the mount at `path`. Descriptors that are open in it stay usable."""
    _call_libc("umount2", path.encode(), _MNT_DETACH)


def enable_loopback() -> None:
    with socket.socket() as any_socket:
        fcntl.ioctl(any_socket, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))


def set_capabilities(mask: int) -> None:
    """Set the effective and the permitted capabilities to the bit mask `mask`."""
    _call_libc("capset", _CapabilityHeader(_LINUX_CAPABILITY_VERSION_3, 0), _CapabilitySets(mask, mask))


def drop_privileges() -> None:
    """Change from root to nobody, and drop every capability except those that set up namespaces."""
    if os.getuid() == 0:
        _call_prctl(_PR_SET_KEEPCAPS, 1)
        os.setgroups([])
        os.setresgid(NOBODY, NOBODY, NOBODY)
        os.setresuid(NOBODY, NOBODY, NOBODY)
        _call_prctl(_PR_SET_DUMPABLE, 1)  # Changing the user made our memory figures in /proc unreadable to the host.
    set_capabilities(1 << _CAP_SYS_ADMIN | 1 << _CAP_NET_ADMIN)


def load_seccomp_filter(instructions: bytes) -> None:
    """Apply the classic BPF program `instructions` to this process and its descendants."""
    _call_prctl(_PR_SET_NO_NEW_PRIVS, 1)
    program = _FilterProgram(len(instructions) // _BPF_INSTRUCTION_BYTES, instructions)
    _call_prctl(_PR_SET_SECCOMP, _SECCOMP_MODE_FILTER, ctypes.byref(program))


def create_seccomp_listener(syscall_number: int, instructions: bytes) -> int | None:
    """Add the filter `instructions`, and return the descriptor for its notifications, or None if that is unsupported.

    `syscall_number` is that of seccomp(2), for which the C library has no wrapper. The flag that keeps signals from
    interrupting a system call while the listener handles it needs Linux 5.19.
    """
    program = _FilterProgram(len(instructions) // _BPF_INSTRUCTION_BYTES, instructions)
    for optional_flag in (_SECCOMP_FILTER_FLAG_WAIT_KILLABLE_RECV, 0):
        arguments = (syscall_number, _SECCOMP_SET_MODE_FILTER, _SECCOMP_FILTER_FLAG_NEW_LISTENER | optional_flag)
        fd: int = _libc.syscall(*map(ctypes.c_long, arguments), ctypes.byref(program))
        if fd >= 0:
            return fd
    return None
