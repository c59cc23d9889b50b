"""Convert the execution of a sandboxed job to an `AttemptResult`, and add advice to errors that the sandbox caused.

What the worker observed, such as an exceeded limit or a denied host, takes precedence over what the skill reports.
"""

import errno
import posixpath
import re
import sys
from typing import Any

from skillq import json_decoding
from skillq.errors import SkillqError
from skillq.jobs.leases import AttemptResult
from skillq.runtime import reply_encoding
from skillq.runtime.skill_paths import SKILL_DIRECTORY
from skillq.text import decode_utf8
from skillq_sandbox.constants import MAX_OPEN_FILES, MB, THREADS_PER_PROCESS
from skillq_sandbox.models import ExecutionResult, ResourceLimits, TerminationReason
from skillq_workers.execution import attempt_results
from skillq_workers.execution.claimed_job import ClaimedJob
from skillq_workers.sandboxed.dependency_installer import guess_package_name
from skillq_workers.sandboxed.egress_proxy import Denial
from skillq_workers.sandboxed.execution_plan import ExecutionPlan

_STREAM_BYTES_AFTER_OUTPUT_LIMIT = 16 * 1024
_STDERR_TAIL_LENGTH = 2000
_COMMAND_NOT_FOUND_EXIT_CODE = 127
_NO_PROC_ADVICE = (
    "That needs /proc/self, which a sandbox cannot have while the worker's container masks parts of /proc. "
    "Use `-`, `>&2`, a pipe or a temporary file, "
    "or start the container with `--security-opt systempaths=unconfined`."
)
_SYSTEM_FILES_ADVICE = (
    "A sandbox has no /sys, and its /proc shows only CPU and memory figures and its own processes. "
    "In a container, showing the processes needs `--security-opt systempaths=unconfined`."
)
_ADVICE_BY_ERRNO = {
    errno.EMFILE: f"A sandboxed process may have {MAX_OPEN_FILES} open files. Close each file after use.",
    errno.ENOSYS: "A sandbox has no memfd, System V IPC, message queues, ptrace or io_uring. Use a file in /dev/shm.",
    errno.EAFNOSUPPORT: "A sandbox has only Unix, IPv4 and IPv6 sockets, and its only interface is 127.0.0.1.",
}
# For each exceeded limit: its field in ResourceLimits, and the template of its message.
_LIMITS_BY_REASON = {
    TerminationReason.TIME: ("timeout_s", "ran for more than {:g} s"),
    TerminationReason.CPU: ("cpu_s", "used more than {:g} s of CPU time"),
    TerminationReason.MEMORY: ("memory_mb", "used more than {:g} MB"),
    TerminationReason.DISK: ("disk_mb", "filled its {:g} MB of disk"),
    TerminationReason.OUTPUT: ("output_mb", "printed and returned more than {:g} MB"),
}


def classify_outcome(
    job: ClaimedJob, plan: ExecutionPlan, execution: ExecutionResult, denial: Denial | None
) -> AttemptResult:
    """Return the result of `job`. `denial` is the first connection that its proxy rejected, if any."""
    reason = execution.termination_reason
    if reason is TerminationReason.STOPPED:
        return attempt_results.build_interrupted(job)
    skill = job.manifest.name
    is_script = job.manifest.kind == "script"
    max_stream_bytes = _STREAM_BYTES_AFTER_OUTPUT_LIMIT if reason is TerminationReason.OUTPUT else None
    extra_fields: dict[str, Any] = {
        "stdout": decode_utf8(execution.stdout[:max_stream_bytes]),
        "stderr": decode_utf8(execution.stderr[:max_stream_bytes]),
        "usage": {name: round(getattr(execution, name), 4) for name in ("wall_s", "cpu_s", "memory_mb")},
    }
    if not reason and (is_script or execution.reply is None):
        extra_fields["exit_code"] = execution.exit_code
    attempt_results.add_deleted_files(extra_fields, execution.deleted_files)

    reply = execution.reply or b""
    error: SkillqError | None = None
    if denial:
        masked_host = plan.secrets.mask_text(denial.host, is_lowercased=True)
        error = _build_denial_error(skill, denial._replace(host=masked_host))
    elif reason:
        error = _build_termination_error(skill, reason, plan.program.limits)
    elif is_script and execution.exit_code == 0:
        reply = reply_encoding.DATA + _get_printed_json(execution.stdout)
    elif reported_error := attempt_results.parse_reported_error(reply):
        error = _add_advice(skill, reported_error, plan)
    elif is_script:
        error = _add_advice(skill, _infer_script_error(execution.exit_code, extra_fields["stderr"]), plan)
    elif not reply:
        message = f"{skill} {attempt_results.describe_exit(execution.exit_code)} before it returned."
        error = SkillqError("SKILL_ERROR", message)
    if error:
        return attempt_results.build_failure(job.attempt, error, execution.wall_s, extra_fields, execution.files)
    return attempt_results.classify_reply(job, reply, execution.wall_s, extra_fields, execution.files)


def _get_printed_json(stdout: bytes) -> bytes:
    """Return `stdout` if it is one JSON object or array of at most 1 MB, and otherwise `null`."""
    if len(stdout) > MB or stdout.lstrip()[:1] not in (b"{", b"["):
        return b"null"
    try:
        json_decoding.decode(stdout)
    except ValueError:
        return b"null"
    return stdout


def _build_termination_error(skill: str, reason: TerminationReason, limits: ResourceLimits) -> SkillqError:
    if reason is TerminationReason.FILES:
        return attempt_results.make_too_many_files_error(skill)
    if reason is TerminationReason.NAME_CONFLICT:
        message = f"An input file and a directory of {skill} have the same name. Rename the file."
        return SkillqError("INVALID_INPUT", message)
    if reason is TerminationReason.NO_PROC:
        message = (
            f"{skill} used process substitution, `<(...)`, or used /dev/stdin, /dev/stdout, /dev/stderr or /dev/fd "
            f"for a stream that may have been redirected. {_NO_PROC_ADVICE}"
        )
        return SkillqError("SANDBOX_UNAVAILABLE", message)
    if reason is TerminationReason.PROCESSES:
        message = (
            f"{skill} started more than {limits.processes} processes or {limits.processes * THREADS_PER_PROCESS} "
            "threads. Use fewer workers, or raise `processes` under `limits` in its SKILL.md."
        )
        return SkillqError(reason.value, message, details={"processes": limits.processes})
    limit_name, template = _LIMITS_BY_REASON[reason]
    limit = getattr(limits, limit_name)
    return SkillqError(reason.value, f"{skill} {template.format(limit)}.", details={limit_name: limit})


def _build_denial_error(skill: str, denial: Denial) -> SkillqError:
    cause = f", which is the private address {denial.private_address}" if denial.private_address else ""
    missing_pattern = _format_host_pattern(denial.private_address or denial.host, denial.port)
    fix = f'add "{missing_pattern}" to `network` under [grants."{skill}"] in skillq.toml'
    message = f"{skill} may not reach {_format_host_pattern(denial.host, denial.port)}{cause}. To allow it, {fix}."
    return SkillqError("NETWORK_DENIED", message, details={"host": denial.host, "port": denial.port})


def _format_host_pattern(host: str, port: int) -> str:
    """Return `host` and `port` as they are written in a grant."""
    bracketed_host = f"[{host}]" if ":" in host else host
    return bracketed_host if port in (80, 443) else f"{bracketed_host}:{port}"


def _infer_script_error(exit_code: int, stderr: str) -> SkillqError:
    """Infer the error from the end of `stderr`, for a script that is not Python or that caught its own exception."""
    tail = stderr[-_STDERR_TAIL_LENGTH:]
    if match := re.search(r"No module named '([\w.]+)'\s*\Z", tail):
        return SkillqError("MISSING_DEPENDENCY", match[0], details={"module": match[1]})
    if exit_code == _COMMAND_NOT_FOUND_EXIT_CODE:
        missing_pattern = r"([\w.+-]+: command not found)"
    else:
        missing_pattern = r"Error.*: (Cannot find (?:module|package) '[\w@][^'\n]*')"  # From Node.
    if match := re.search(missing_pattern, tail):
        return SkillqError("MISSING_DEPENDENCY", f"{match[1]}. Install it on the worker, or put it in the skill.")
    if match := re.search(r"(?:getaddrinfo E\w+|connect (?:ECONNREFUSED|ENETUNREACH)) ([\w.:-]+)", tail):
        return SkillqError("NETWORK_DENIED", match[0], details={"host": match[1]})  # Node, without the proxy.
    if match := re.search(r"(?im)^.{0,200}read-only file system.{0,200}", tail):
        return SkillqError("ACCESS_DENIED", match[0])
    return SkillqError("SKILL_ERROR", f"The script {attempt_results.describe_exit(exit_code)}.")


def _describe_missing_module(skill: str, module: str, plan: ExecutionPlan) -> str:
    """Advise an installation only for a name that neither the bundle, the operator nor Python provides."""
    top_level = module.partition(".")[0]
    grant = f'under [grants."{skill}"] in skillq.toml'
    if path := plan.module_paths.get(top_level.casefold()):
        directory = posixpath.join(SKILL_DIRECTORY, posixpath.dirname(path)).rstrip("/")
        return (
            f'{skill} cannot import "{module}". "{path}" is part of the skill, so no package is missing: '
            f'check the spelling, and that "{directory}" is on sys.path.'
        )
    if distribution := plan.hidden_modules.get(top_level):
        return (
            f'{skill} imports "{module}", which is the operator\'s own code and is hidden from sandboxes. '
            f'To allow it, add `dependencies = ["{distribution}"]` {grant}.'
        )
    if top_level.lstrip("_") in sys.stdlib_module_names or top_level in sys.stdlib_module_names:
        return f'{skill} imports "{module}", a standard library module that the worker\'s Python lacks.'
    package = guess_package_name(module)
    return (
        f'{skill} imports "{module}", which is not installed. '
        f'Add `dependencies: [{package}]` to its SKILL.md, or `dependencies = ["{package}"]` {grant}.'
    )


def _add_advice(skill: str, error: SkillqError, plan: ExecutionPlan) -> SkillqError:
    """If a restriction of the sandbox has caused `error`, return it with a message that says how to fix that."""
    if error.details.get("type") in ("ImportError", "AttributeError"):  # A masked package imports as an empty one.
        for hidden_module in plan.hidden_imports:
            if f"'{hidden_module}'" in error.message:
                error = SkillqError("MISSING_DEPENDENCY", details=error.details | {"module": hidden_module})
    if error.code == "MISSING_DEPENDENCY" and (module := error.details.get("module")):
        error.message = _describe_missing_module(skill, str(module)[:100], plan)
    elif error.details.get("type") == "NoSuchProcess" or re.search(r"No such file .*'/(proc|sys)/", error.message):
        error.message = f"{error.message.rstrip('.')}. {_SYSTEM_FILES_ADVICE}"
    elif (number := re.match(r"OSError: \[Errno (\d{1,3})\]", error.message)) and int(number[1]) in _ADVICE_BY_ERRNO:
        error.message = f"{error.message.rstrip('.')}. {_ADVICE_BY_ERRNO[int(number[1])]}"
    elif error.code == "NETWORK_DENIED" and "host" in error.details:
        host = str(error.details["host"])[:253] or "the network"
        error.message = f"{skill} may not connect to {host}. Only granted hosts can be reached, through HTTPS_PROXY."
    elif error.code == "ACCESS_DENIED" and error.details.get("type", "OSError") == "OSError":
        error.message = f"{error.message.rstrip('.')}. A skill may write only in its working directory and /tmp."
    elif error.details.get("type") == "MemoryError":
        error.message = _build_termination_error(skill, TerminationReason.MEMORY, plan.program.limits).message
    return error
