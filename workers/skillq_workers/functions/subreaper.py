"""Run a child process, and kill all its descendants when it ends."""

import contextlib
import os
import select
import signal
import sys
import traceback
from collections.abc import Callable
from pathlib import Path

from skillq_sandbox.guest import syscalls


def supervise_child(control_fd: int, child_fds: list[int], child_main: Callable[[], None]) -> None:
    """Fork a child that runs `child_main` and keeps `child_fds`.

    When the child exits or `control_fd` becomes readable, kill the child's process tree, and write its exit code to
    `control_fd`.
    """
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    syscalls.set_child_subreaper()  # Orphaned descendants become our children, so daemonizing does not hide them.
    child_pid = os.fork()
    if child_pid == 0:
        os.close(control_fd)
        _run_child(child_fds, child_main)
    for fd in child_fds:
        os.close(fd)

    wait_status_by_pid = _wait_for_exit(child_pid, control_fd)
    children_path = Path(f"/proc/self/task/{os.getpid()}/children")
    with contextlib.suppress(ChildProcessError):  # Raised when no child is left.
        while True:
            for pid in children_path.read_text().split():
                os.kill(int(pid), signal.SIGKILL)
            reaped_pid, wait_status = os.wait()
            wait_status_by_pid[reaped_pid] = wait_status
    with contextlib.suppress(ConnectionError):
        os.write(control_fd, b"%d" % os.waitstatus_to_exitcode(wait_status_by_pid[child_pid]))


def _wait_for_exit(child_pid: int, control_fd: int) -> dict[int, int]:
    """Reap children until `child_pid` exits or `control_fd` is readable. Return its wait status, if it has exited."""
    # `os.pidfd_open` would be simpler, but a Python that was built against old kernel headers lacks it.
    wakeup_read_fd, wakeup_write_fd = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.set_wakeup_fd(wakeup_write_fd, warn_on_full_buffer=False)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    poll = select.poll()
    poll.register(control_fd, select.POLLIN)
    poll.register(wakeup_read_fd, select.POLLIN)
    while True:
        reaped_pid, wait_status = os.waitpid(-1, os.WNOHANG)
        if reaped_pid == child_pid:
            return {child_pid: wait_status}
        if reaped_pid:
            continue
        if control_fd in dict(poll.poll()):
            return {}
        os.read(wakeup_read_fd, 4096)


def _run_child(fds: list[int], child_main: Callable[[], None]) -> None:
    """Run `child_main` in a new session, and exit. Subprocesses do not inherit `fds`."""
    try:
        os.setsid()
        syscalls.set_parent_death_signal(signal.SIGKILL)
        for fd in fds:
            os.set_inheritable(fd, False)
        child_main()
    except BaseException:
        traceback.print_exc()
    sys.stdout.flush()
    os._exit(1)
