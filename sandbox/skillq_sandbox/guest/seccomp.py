"""Build the seccomp filter that restricts a sandbox's system calls.

Dropped capabilities already exclude the privileged calls. Those listed here would reach another process, hold state or
memory that outlives an execution or escapes its limits, or expose large and rarely needed parts of the kernel.
"""

import errno
import os
import socket
import struct
from typing import NamedTuple


class PathSyscall(NamedTuple):
    """A system call that takes a path. With `path_index` 1, the first argument is a directory descriptor."""

    numbers: tuple[int | None, int | None]
    path_index: int
    creates_link: bool = False


# For each machine: its AUDIT_ARCH value, and its index in the pairs of system call numbers below.
_ARCHITECTURES = {"x86_64": (0xC000003E, 0), "aarch64": (0xC00000B7, 1)}
# These fail with ENOSYS, as if the kernel lacked them.
_BLOCKED_SYSCALLS = {
    "ptrace": (101, 117),
    "process_vm_readv": (310, 270),
    "process_vm_writev": (311, 271),
    "pidfd_getfd": (438, 438),
    "setns": (308, 268),
    "add_key": (248, 217),
    "request_key": (249, 218),
    "keyctl": (250, 219),
    "shmget": (29, 194),
    "semget": (64, 190),
    "msgget": (68, 186),
    "mq_open": (240, 180),
    "memfd_create": (319, 279),
    "memfd_secret": (447, 447),
    "syslog": (103, 116),
    "bpf": (321, 280),
    "perf_event_open": (298, 241),
    "userfaultfd": (323, 282),
    "fanotify_init": (300, 262),
    "io_uring_setup": (425, 425),
}
# For each call: its numbers, the allowed values of its first argument, and the errno for any other value.
_RESTRICTED_SYSCALLS = {
    "socket": ((41, 198), (socket.AF_UNIX, socket.AF_INET, socket.AF_INET6), errno.EAFNOSUPPORT),
    "prlimit64": ((302, 261), (0,), errno.EPERM),
}
_PATH_SYSCALLS = {
    "open": PathSyscall((2, None), path_index=0),
    "creat": PathSyscall((85, None), path_index=0),
    "stat": PathSyscall((4, None), path_index=0),
    "access": PathSyscall((21, None), path_index=0),
    "openat": PathSyscall((257, 56), path_index=1),
    "openat2": PathSyscall((437, 437), path_index=1),
    "newfstatat": PathSyscall((262, 79), path_index=1),
    "statx": PathSyscall((332, 291), path_index=1),
    "faccessat": PathSyscall((269, 48), path_index=1),
    "faccessat2": PathSyscall((439, 439), path_index=1),
    "symlink": PathSyscall((88, None), path_index=0, creates_link=True),
    "symlinkat": PathSyscall((266, 36), path_index=0, creates_link=True),
}
_SECCOMP_NUMBERS = (317, 277)
_FALLOCATE_NUMBERS = (285, 47)
_SETSOCKOPT_NUMBERS = (54, 208)
_FIRST_X32_NUMBER = 0x40000000

# Classic BPF opcodes.
_LOAD = 0x20
_JUMP_IF_EQUAL = 0x15
_JUMP_IF_AT_LEAST = 0x35
_RETURN = 0x06

# Offsets in `struct seccomp_data`.
_NUMBER_OFFSET = 0
_ARCHITECTURE_OFFSET = 4
_ARGUMENT_OFFSETS = (16, 24, 32)

_SECCOMP_RET_ALLOW = 0x7FFF0000
_SECCOMP_RET_USER_NOTIF = 0x7FC00000
_SECCOMP_RET_ERRNO = 0x00050000


def build_filter(on_disk: bool = False) -> bytes:
    """Return the filter as classic BPF. `on_disk` is whether the working directory is on a real disk."""
    architecture, number_index = _ARCHITECTURES[os.uname().machine]
    allow = _encode_instruction(_RETURN, _SECCOMP_RET_ALLOW)
    instructions = [
        _encode_instruction(_LOAD, _ARCHITECTURE_OFFSET),
        _encode_instruction(_JUMP_IF_EQUAL, architecture, skip_if_true=1),
        _encode_errno(errno.ENOSYS),
        _encode_instruction(_LOAD, _NUMBER_OFFSET),
        _encode_instruction(_JUMP_IF_AT_LEAST, _FIRST_X32_NUMBER, skip_if_false=1),
        _encode_errno(errno.ENOSYS),
    ]
    for numbers in _BLOCKED_SYSCALLS.values():
        instructions += _encode_if_equal(numbers[number_index], [_encode_errno(errno.ENOSYS)])
    if on_disk:
        # fallocate could take any amount of disk space between two measurements. The C library falls back to writing.
        instructions += _encode_if_equal(_FALLOCATE_NUMBERS[number_index], [_encode_errno(errno.EOPNOTSUPP)])

    # SO_SNDBUF succeeds without effect, because the host counts a Unix socket at the default buffer size.
    check_option = [
        _encode_instruction(_LOAD, _ARGUMENT_OFFSETS[2]),
        *_encode_if_equal(socket.SO_SNDBUF, [_encode_errno(0)]),
    ]
    check_level = [
        _encode_instruction(_LOAD, _ARGUMENT_OFFSETS[1]),
        *_encode_if_equal(socket.SOL_SOCKET, check_option),
    ]
    instructions += _encode_if_equal(_SETSOCKOPT_NUMBERS[number_index], [*check_level, allow])

    for numbers, allowed_values, error_number in _RESTRICTED_SYSCALLS.values():
        check_argument = [_encode_instruction(_LOAD, _ARGUMENT_OFFSETS[0])]
        for value in allowed_values:
            check_argument += _encode_if_equal(value, [allow])
        instructions += _encode_if_equal(numbers[number_index], [*check_argument, _encode_errno(error_number)])
    return b"".join([*instructions, allow])


def build_path_filter() -> bytes:
    """Return a filter that reports each `PathSyscall` to a listener. `build_filter` rejects other architectures."""
    instructions = [_encode_instruction(_LOAD, _NUMBER_OFFSET)]
    for number in get_path_syscalls():
        instructions += _encode_if_equal(number, [_encode_instruction(_RETURN, _SECCOMP_RET_USER_NOTIF)])
    return b"".join([*instructions, _encode_instruction(_RETURN, _SECCOMP_RET_ALLOW)])


def get_path_syscalls() -> dict[int, PathSyscall]:
    """Return this machine's system calls that take a path, by their number."""
    _, number_index = _ARCHITECTURES[os.uname().machine]
    return {number: call for call in _PATH_SYSCALLS.values() if (number := call.numbers[number_index]) is not None}


def get_seccomp_syscall_number() -> int:
    _, number_index = _ARCHITECTURES[os.uname().machine]
    return _SECCOMP_NUMBERS[number_index]


def _encode_if_equal(value: int, body: list[bytes]) -> list[bytes]:
    """Return instructions that run `body` only if the last loaded word equals `value`."""
    return [_encode_instruction(_JUMP_IF_EQUAL, value, skip_if_false=len(body)), *body]


def _encode_errno(error_number: int) -> bytes:
    """Return an instruction that skips the system call and makes it fail with `error_number`, or succeed with 0."""
    return _encode_instruction(_RETURN, _SECCOMP_RET_ERRNO | error_number)


def _encode_instruction(opcode: int, value: int, skip_if_true: int = 0, skip_if_false: int = 0) -> bytes:
    return struct.pack("HBBI", opcode, skip_if_true, skip_if_false, value)
