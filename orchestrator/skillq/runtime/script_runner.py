"""Run a script as if it had been started from a shell in the working directory."""

import binascii
import builtins
import os
import signal
import sys
from collections.abc import Callable
from importlib.machinery import SourceFileLoader
from types import CodeType, ModuleType
from typing import Any

from skillq.runtime import error_classification, reply_encoding
from skillq.runtime.skill_paths import expand_skill_directory

_PROGRAMS = {"shell": "bash", "node": "node"}
_STDIN_PATH = "/job/stdin"


def run_script(
    path: str, language: str, script_input: dict[str, Any], load_code: Callable[[], CodeType], package: str | None
) -> tuple[int, bytes]:
    """Run the script at `path` with the `args` and stdin of `script_input`.

    A shell or Node.js script replaces this process. For Python, `load_code` supplies the code and `package` its
    `__package__`. Return the exit code, which is negative for a signal, and an ERROR line if the script raised.
    """
    with open(_STDIN_PATH, "wb") as stdin:
        stdin.write(script_input.get("stdin", "").encode() + binascii.a2b_base64(script_input.get("stdin_base64", "")))
    with open(_STDIN_PATH, "rb") as stdin:
        os.dup2(stdin.fileno(), 0)
    argv = [path, *map(expand_skill_directory, script_input.get("args", ()))]
    if language == "python":
        return _run_python(argv, load_code, package)

    program = _PROGRAMS[language]
    for signal_number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores them, and exec would preserve that.
        signal.signal(signal_number, signal.SIG_DFL)
    try:
        os.execvp(program, [program, *argv])
    except FileNotFoundError:
        return 127, reply_encoding.encode_error(
            "MISSING_DEPENDENCY", f"The script needs {program}. Install it on the worker."
        )


def create_main_module() -> ModuleType:
    """Replace the fork server's `__main__` with an empty module, and return it."""
    main = sys.modules["__main__"] = ModuleType("__main__")
    vars(main).update(__builtins__=builtins, __annotations__={})
    if "__mp_main__" in sys.modules:  # A preloaded multiprocessing has aliased the previous `__main__`.
        sys.modules["__mp_main__"] = main
    return main


def _run_python(argv: list[str], load_code: Callable[[], CodeType], package: str | None) -> tuple[int, bytes]:
    namespace = vars(create_main_module())
    loader = SourceFileLoader("__main__", argv[0])
    namespace.update(__file__=argv[0], __cached__=None, __package__=package, __loader__=loader)
    sys.argv = argv
    sys.orig_argv = [sys.executable, *argv]
    try:
        exec(load_code(), namespace)
    except SystemExit as exit_request:
        return _get_exit_code(exit_request), b""
    except BaseException as error:
        uncaught_error = error
    else:
        return 0, b""
    reply = error_classification.encode_classified_exception(uncaught_error)
    try:
        _print_uncaught_exception(uncaught_error)
    except SystemExit as exit_request:
        return _get_exit_code(exit_request), reply
    exit_code = -signal.SIGINT if type(uncaught_error) is KeyboardInterrupt else 1
    return exit_code, reply


def _get_exit_code(exit_request: SystemExit) -> int:
    """Return the exit code of `exit_request`. Print a `code` that is not an integer, as the interpreter does."""
    if exit_request.code is None:
        return 0
    if isinstance(exit_request.code, int):
        return exit_request.code & 0xFF
    print(exit_request.code, file=sys.stderr)
    return 1


def _print_uncaught_exception(error: BaseException) -> None:
    """Call `sys.excepthook` as the interpreter does. Raises SystemExit if the hook does."""
    _remove_runtime_frames(error)
    sys.last_type = type(error)
    sys.last_value = error
    sys.last_traceback = error.__traceback__
    try:
        sys.excepthook(type(error), error, error.__traceback__)
    except Exception as hook_error:
        _remove_runtime_frames(hook_error)
        print("Error in sys.excepthook:", file=sys.stderr)
        sys.__excepthook__(type(hook_error), hook_error, hook_error.__traceback__)
        print("\nOriginal exception was:", file=sys.stderr)
        sys.__excepthook__(type(error), error, error.__traceback__)


def _remove_runtime_frames(error: BaseException) -> None:
    """Make the traceback of `error` start in the script."""
    runtime_paths = (os.path.dirname(__file__), "<frozen importlib")
    traceback = error.__traceback__
    while traceback and traceback.tb_frame.f_code.co_filename.startswith(runtime_paths):
        traceback = traceback.tb_next
    error.__traceback__ = traceback
