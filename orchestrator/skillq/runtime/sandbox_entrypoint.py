"""The entrypoint module of skill sandboxes: compile a bundle's code in advance, and run it when a request arrives."""

import contextlib
import json
import os
import sys
import warnings
from collections.abc import Callable
from importlib import import_module
from importlib.machinery import SourceFileLoader
from types import CodeType, ModuleType
from typing import Any

from skillq.runtime import error_classification, job_context, reply_encoding, script_runner
from skillq.runtime.skill_paths import DIRECTORY_VARIABLE, SKILL_DIRECTORY

_WARMUP_PAYLOAD = b'{"job":{"id":"0","attempt":1,"context":null,"may_call":false},"input":{"items":[1.5,"a\\n"]}}\n'


def prepare_program(options: dict[str, Any]) -> "SkillProgram":
    """The fork server calls this once in each sandbox's init process."""
    return SkillProgram(options)


class SkillProgram:
    """Implements `skillq_sandbox.guest.job_process.Program` for one entry point of a bundle."""

    def __init__(self, options: dict[str, Any]) -> None:
        """Import and compile what the entry point needs. The init process is privileged, so no bundle code may run.

        `options` has the entry point's path (`entry`), its `language` if it is a script, its `package` for relative
        imports, the `stdlib` modules that it imports, and the paths of the bundle's Python `sources` that it uses.
        """
        self._entry: str = options["entry"]
        self._language: str | None = options["language"]
        self._package: str | None = options["package"]
        for name in options["stdlib"]:
            with contextlib.suppress(Exception):
                import_module(name)
        self._entry_code: CodeType | None = None
        for path in options["sources"]:
            # After an error or a warning, the job process compiles the file again and reports it.
            with contextlib.suppress(Exception), warnings.catch_warnings(action="error", category=SyntaxWarning):
                code = _compile_source(path)  # This also writes bytecode for `import` to find.
                if path == self._entry:
                    self._entry_code = code
        sys.dont_write_bytecode = True
        os.environ[DIRECTORY_VARIABLE] = SKILL_DIRECTORY
        self._entry_directory = os.path.dirname(f"{SKILL_DIRECTORY}/{self._entry}")
        self._import_path = _build_import_path(self._entry_directory)
        self._shadowed_modules = _list_shadowed_modules(self._entry_directory, options["sources"])

    def prepare_process(self) -> None:
        """Make the bundle importable, which only the unprivileged job process may do, and warm up the request path."""
        # A forked process copies each page that it first writes to, even for a reference count. Running the same code
        # on a sample takes those page faults before the request arrives.
        reply_encoding.encode_result(json.loads(_WARMUP_PAYLOAD))
        if self._language in (None, "python"):
            sys.path[:] = self._import_path
            for name in self._shadowed_modules:
                sys.modules.pop(name, None)

    def handle_request(self, payload: bytes, send: Callable[[bytes], None], channel_fd: int) -> int:
        request = json.loads(payload)
        job_context.set_current_job(job_context.CurrentJob(request["job"], send, channel_fd))
        for name, value in request["secrets"].items():
            os.environ[name] = value
        os.environ["PWD"] = request["job"]["workdir"]
        job_pid = os.getpid()
        if self._language:
            exit_code, reply = script_runner.run_script(
                f"{SKILL_DIRECTORY}/{self._entry}", self._language, request["input"], self._load_code, self._package
            )
        else:
            exit_code = 0
            reply = self._call_run_function(request["input"])
        if reply and os.getpid() == job_pid:  # A process that the skill forked may get here too.
            send(reply)
        return exit_code

    def _load_code(self) -> CodeType:
        return self._entry_code or _compile_source(self._entry)

    def _call_run_function(self, arguments: dict[str, Any]) -> bytes:
        """Import the entry point as the module `run`, call its `run(**arguments)`, and return the encoded reply."""
        try:
            code = self._load_code()
            module = sys.modules["run"] = ModuleType("run")
            module.__file__ = code.co_filename
            sys.argv = [code.co_filename]
            exec(code, vars(module))
            result = module.run(**arguments)
            if hasattr(result, "__await__"):
                result = import_module("asyncio").run(result)
            return reply_encoding.encode_result(result)
        except BaseException as error:
            return error_classification.encode_classified_exception(error)


def _compile_source(path: str) -> CodeType:
    code = SourceFileLoader("skill", f"{SKILL_DIRECTORY}/{path}").get_code("skill")
    assert code is not None
    return code


def _build_import_path(entry_directory: str) -> list[str]:
    """Return `sys.path` with the bundle's directories and its installed dependencies added."""
    import_path = [entry_directory, *sys.path]
    if "/site" not in import_path and os.path.isdir("/site"):
        import_path.insert(import_path.index("/runtime") + 1, "/site")
    if entry_directory != SKILL_DIRECTORY:
        import_path.insert(import_path.index("/runtime"), SKILL_DIRECTORY)
    return import_path


def _list_shadowed_modules(entry_directory: str, source_paths: list[str]) -> list[str]:
    """Return the module names that a new interpreter would find in `entry_directory` first, such as a `json.py`."""
    names = []
    for path in source_paths:
        name = os.path.basename(path).removesuffix(".py")
        if f"{SKILL_DIRECTORY}/{path}" == f"{entry_directory}/{name}.py" and name not in sys.builtin_module_names:
            names.append(name)
    return names
