"""End a forked interpreter with the effects of a normal exit, at a cost proportional to what the program created.

`Py_Finalize` writes to every object of the preloaded modules, so a forked process copies all their pages.
The init process has frozen those objects, which makes `gc.get_objects()` list only the program's. After threads are
joined and `atexit` handlers have run, the process exits at the first stage that leaves nothing to finalize:

1. at once;
2. after releasing the modules that the program imported;
3. through the interpreter's own finalization.

The destructors of preloaded shared libraries are as costly, so stage 1 only flushes C streams, unless the program has
loaded a library itself.
"""

import atexit
import ctypes
import gc
import os
import select
import signal
import sys
import weakref
from _thread import _count as count_other_threads
from types import ModuleType
from typing import NoReturn

# The kernel allocates the lowest free number, so a program with open descriptors has one in this range.
_PROGRAM_DESCRIPTORS = range(4, 36)

_libc = ctypes.PyDLL(None)
_exit_process = _libc.exit
_flush_c_streams = _libc.fflush
_exit_interpreter = ctypes.pythonapi.Py_Exit
_descriptor_poll = select.poll()
for _descriptor in _PROGRAM_DESCRIPTORS:
    _descriptor_poll.register(_descriptor, 0)
_NO_OPEN_DESCRIPTORS = [(descriptor, select.POLLNVAL) for descriptor in _PROGRAM_DESCRIPTORS]


class _LinkMap(ctypes.Structure):
    """The start of the dynamic linker's `struct link_map`, a list of the loaded libraries."""

    _fields_ = [(name, ctypes.c_void_p) for name in ("l_addr", "l_name", "l_ld", "l_next")]


_last_library = _LinkMap.from_address(_libc._handle)


def freeze_preloaded_state() -> None:
    """Call before a fork. The child finalizes only the objects and libraries that are added after this."""
    global _last_library
    while _last_library.l_next:
        _last_library = _LinkMap.from_address(_last_library.l_next)
    gc.freeze()


def prefault_exit_path() -> None:
    """Run the read-only checks of `exit_interpreter`, so that their copy-on-write faults precede the request."""
    count_other_threads()
    _flush_standard_streams()
    _are_streams_original()
    _has_pending_finalizers()


def exit_interpreter(exit_code: int) -> NoReturn:
    """Finalize, then exit with `exit_code`. A negative `exit_code` is a signal that ends the process instead."""
    if exit_code < 0:
        signal.signal(-exit_code, signal.SIG_DFL)
        _libc["__cxa_atexit"](_libc["raise"], ctypes.c_void_p(-exit_code), None)
    _join_threads()
    atexit._run_exitfuncs()
    # Only the interpreter can stop daemon threads, and it reports a failed flush with exit code 120.
    if not count_other_threads() and _flush_standard_streams():
        is_finalized = _are_streams_original() and not _has_pending_finalizers()
        if is_finalized and exit_code >= 0 and not _last_library.l_next:
            _flush_c_streams(None)
            os._exit(exit_code)
        if is_finalized or _finalize_program_objects():
            _exit_process(exit_code)  # Runs C exit handlers and flushes C streams.
    gc.unfreeze()
    _exit_interpreter(exit_code)
    raise AssertionError("Py_Exit returned.")


def _join_threads() -> None:
    """Also shuts down the executors of `concurrent.futures` and of libraries such as joblib."""
    if threading := sys.modules.get("threading"):
        try:
            threading._shutdown()
        except BaseException as error:  # The interpreter also reports it and continues.
            sys.excepthook(type(error), error, error.__traceback__)


def _flush_standard_streams() -> bool:
    """Return whether every open standard stream was flushed."""
    try:
        for stream in (sys.stdout, sys.stderr):
            if stream is not None and not getattr(stream, "closed", False):
                stream.flush()
    except Exception:
        return False
    return True


def _finalize_program_objects() -> bool:
    """Return False if objects remain that only the interpreter's own finalization can reach."""
    gc.collect()  # As in the interpreter. It finalizes an owner first, such as a buffer before its file.
    references = _release_program_modules()
    gc.collect()
    if not _flush_standard_streams():  # Such as a detached original, which the interpreter would not flush again.
        vars(sys).update(stdout=None)
    if not _has_pending_finalizers():
        return True
    # The interpreter clears the globals of the modules that are still referenced.
    sys.modules.update({name: module for name, reference in references.items() if (module := reference())})
    return False


def _are_streams_original() -> bool:
    return sys.stdout is sys.__stdout__ and sys.stderr is sys.__stderr__


def _has_pending_finalizers() -> bool:
    """An open descriptor reveals extension objects that clean up without `__del__`, such as SQLite connections."""
    if _descriptor_poll.poll(0) != _NO_OPEN_DESCRIPTORS:
        return True
    return any(hasattr(object_type, "__del__") for object_type in set(map(type, gc.get_objects())))


def _release_program_modules() -> dict[str, "weakref.ref[ModuleType]"]:
    """Drop the references that `sys` holds to the program's objects, and return weak references to its modules."""
    for name in ("last_exc", "last_type", "last_value", "last_traceback"):
        vars(sys).pop(name, None)
    sys.stdin, sys.stdout, sys.stderr = sys.__stdin__, sys.__stdout__, sys.__stderr__
    module_ids = {id(value) for value in gc.get_objects() if issubclass(type(value), ModuleType)}
    references = {name: weakref.ref(module) for name, module in sys.modules.items() if id(module) in module_ids}
    for name in references:
        sys.modules.pop(name, None)
    return references
