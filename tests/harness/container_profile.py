"""Run a command as a container would: python container_profile.py [--seccomp PROFILE] -- COMMAND...

Under root it becomes an ordinary user first, who can still reach this Python and this checkout.
"""

import argparse
import ctypes
import json
import os
import sys
from pathlib import Path

USER = 10001
libc = ctypes.CDLL(None, use_errno=True)


def check_result(result):
    assert result == 0, os.strerror(ctypes.get_errno() or -result)


def drop_root():
    check_result(libc.unshare(0x20000))
    check_result(libc.mount(None, b"/", None, 1 << 18 | 1 << 14, None))  # From here on, mounts are ours alone.
    needed = sorted({Path(sys.base_prefix).resolve(), Path(sys.prefix).resolve(), Path(__file__).resolve().parents[2]})
    opened = [(path, os.open(path, os.O_PATH)) for path in needed]
    for path, fd in opened:
        for parent in reversed(path.parents):
            if parent.exists() and not parent.stat().st_mode & 0o001:
                check_result(libc.mount(b"tmpfs", bytes(parent), b"tmpfs", 0, b"mode=755"))
        if not path.exists():
            path.mkdir(parents=True)
            check_result(libc.mount(f"/proc/self/fd/{fd}".encode(), bytes(path), None, 1 << 12 | 1 << 14, None))
    check_result(libc.mount(b"/dev/null", b"/proc/cmdline", None, 1 << 12, None))  # Docker masks parts of /proc.
    os.setgroups([])
    os.setgid(USER)
    os.setuid(USER)


def load_profile(profile):
    """With libseccomp, as Docker does."""
    seccomp = ctypes.CDLL("libseccomp.so.2")
    seccomp.seccomp_init.restype = ctypes.c_void_p
    assert profile["defaultAction"] == "SCMP_ACT_ERRNO"
    context = ctypes.c_void_p(seccomp.seccomp_init(0x50000 | profile["defaultErrnoRet"]))
    for rule in profile["syscalls"]:
        assert rule["action"] == "SCMP_ACT_ALLOW" and all(each["op"] == "SCMP_CMP_EQ" for each in rule.get("args", []))
        words = [word for each in rule.get("args", []) for word in (each["index"] | 4 << 32, each["value"], 0)]
        comparisons = (ctypes.c_uint64 * len(words))(*words)
        for name in rule["names"]:
            if (number := seccomp.seccomp_syscall_resolve_name(name.encode())) >= 0:
                check_result(seccomp.seccomp_rule_add_array(context, 0x7FFF0000, number, len(words) // 3, comparisons))
    check_result(seccomp.seccomp_load(context))


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--seccomp", type=lambda path: json.loads(Path(path).read_text()))
    parser.add_argument("command", nargs="+")
    args = parser.parse_args()
    if os.geteuid() == 0:
        drop_root()
    if args.seccomp:
        load_profile(args.seccomp)
    os.execvp(args.command[0], args.command)
