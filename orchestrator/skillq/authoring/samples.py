"""Read, run, compare and record a skill's samples: the files `samples/*.json`, each an input and its result."""

import difflib
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from skillq import json_decoding
from skillq.catalog.diagnostics import SkillLoadError
from skillq.catalog.path_encoding import encode_path
from skillq.client.sync_client import Client, Job
from skillq.errors import SkillqError, format_suggestion
from skillq.loaders.documents import build_json_object
from skillq.results import Result
from skillq.schema import type_summary

_EXPECTATION_KEYS = ("output", "error", "stdout")
_SAMPLE_KEYS = ("input", "files", "context", "description", *_EXPECTATION_KEYS)
# These codes mean that the sample could not be run, and say nothing about the skill.
_ENVIRONMENT_CODES = ("SANDBOX_UNAVAILABLE", "UNAVAILABLE", "WORKER_LOST", "SKILL_NOT_FOUND", "MISSING_DEPENDENCY")
_CRASH_CODES = ("SKILL_ERROR", "INVALID_OUTPUT")
_MAX_DIFF_LINES = 200


@dataclass
class Sample:
    path: Path
    content: dict[str, Any]

    @property
    def files(self) -> dict[str, Path]:
        """The input files, by base name. The sample lists their paths relative to itself."""
        return {Path(name).name: self.path.parent / encode_path(name) for name in self.content.get("files", ())}

    @property
    def expected(self) -> dict[str, Any]:
        """Those of `output`, `error` and `stdout` that the sample states."""
        return {key: self.content[key] for key in _EXPECTATION_KEYS if key in self.content}

    def run(self, client: Client, skill: str) -> Result:
        """Run `skill` with this sample's input, approve every request for approval, and return the final result."""
        job_options: Any = {"files": self.files, "context": self.content.get("context")}
        result = client.run(skill, self.content.get("input"), timeout=0, **job_options)
        while result.job_id and not result.final:
            if result.status == "waiting":
                client.job(result.job_id).approve(by="skills test")
            result = client.job(result.job_id).result(timeout=0.2)
        return result

    def describe_difference(self, result: Result) -> str:
        """Return a diff between the expected result and `result`, or an empty string if they are equal."""
        if not self.expected:
            error_line = f"{result.error.code}: {result.error.message}\n" if result.error else ""
            return f"{error_line}It expects nothing yet. `--record` saves the skill's result as the expected one."
        outcome = _extract_outcome(result, include_stdout="stdout" in self.expected)
        actual = {key: value for key, value in outcome.items() if key in self.expected or key == "error"}
        expected_lines = _format_for_diff(self.expected).splitlines()
        actual_lines = _format_for_diff(actual or {"output": result.data}).splitlines()
        if expected_lines == actual_lines:
            return ""
        lines = list(difflib.unified_diff(expected_lines, actual_lines, "expected", "got", lineterm=""))
        del lines[_MAX_DIFF_LINES:]
        if result.error:
            lines.append(result.error.message)
        return "\n".join(lines)

    def compare_types(self, result: Result) -> dict[str, type_summary.TypeSummary] | None:
        """Return type summaries if the output in `result` has other types than its schema or this sample expects."""
        if result.error:
            return result.error.details.get("shapes") if result.error.code == "INVALID_OUTPUT" else None
        if "output" not in self.content:
            return None
        return type_summary.find_type_drift(self.content.get("input") or {}, self.content["output"], result.data)

    def record_result(self, result: Result, is_script: bool) -> bool:
        """Save `result` as the expected result, and return whether it was saved.

        An error never replaces an expected output, and a crash is never saved. A script's nonzero exit is no crash.
        """
        if error := result.error:
            is_crash = error.code in _CRASH_CODES and not (is_script and result.exit_code)
            if is_crash or "output" in self.content or error.code in _ENVIRONMENT_CODES:
                return False
        inputs = {key: value for key, value in self.content.items() if key not in _EXPECTATION_KEYS}
        self.save_content(inputs | _extract_outcome(result, include_stdout=is_script))
        return True

    def save_content(self, content: dict[str, Any]) -> None:
        self.path.write_text(json.dumps(content, indent=2, ensure_ascii=False) + "\n", "utf-8")


def write_job_sample(job: Job, samples_directory: Path, name: str, is_script: bool) -> Path:
    """Save the finished `job` as the sample `name`, and return its path. Raises CONFLICT and never overwrites."""
    details = job.inspect()
    result = details.result
    path = samples_directory / f"{name}.json"
    files_directory = samples_directory / name
    if not result.final or result.status == "cancelled":
        raise SkillqError("CONFLICT", f"Job {job.id} has no outcome to expect. Its status is {result.status}.")
    if path.exists() or files_directory.exists():
        raise SkillqError("CONFLICT", f"There is a sample {path} already. Choose another --name.")
    if nested_names := [file_name for file_name in details.files if "/" in file_name]:
        message = f'The name of a sample\'s file cannot have a directory, and job {job.id} has "{nested_names[0]}".'
        raise SkillqError("CONFLICT", message)

    samples_directory.mkdir(parents=True, exist_ok=True)
    job.save_files(files_directory, given=True)
    content: dict[str, Any] = {"input": details.input}
    if details.files:
        content["files"] = [f"{name}/{file_name}" for file_name in details.files]
    if details.context:
        content["context"] = details.context
    sample = Sample(path=path, content=content)
    if not sample.record_result(result, is_script):  # After a crash, the sample has no expected result yet.
        sample.save_content(content)
    return path


def list_sample_paths(skill_path: Path) -> list[Path]:
    """Return the samples of a skill directory. A workflow has samples only if its file is named workflow.yaml."""
    directory = skill_path.parent if skill_path.stem == "workflow" and skill_path.is_file() else skill_path
    return sorted(directory.glob("samples/*.json"))


def read_sample(path: Path) -> Sample:
    """Read and validate the sample file `path`. Raises SkillLoadError."""
    text = path.read_bytes()
    try:
        json_decoding.check_depth(text)
        content = json.loads(text, object_pairs_hook=build_json_object)
    except json.JSONDecodeError as error:
        raise SkillLoadError(path, f"bad JSON: {error.msg}.", error.lineno) from None
    except ValueError as error:
        raise SkillLoadError(path, f"bad JSON: {error}.") from None
    if not isinstance(content, dict):
        message = 'must be an object, such as {"input": {…}, "output": …}. Keep input files in a subdirectory.'
        raise SkillLoadError(path, message)
    if unknown_keys := sorted(content.keys() - set(_SAMPLE_KEYS)):
        hint = format_suggestion(unknown_keys[0], _SAMPLE_KEYS)
        raise SkillLoadError(path, f'"{unknown_keys[0]}" is not one of {", ".join(_SAMPLE_KEYS)}.{hint}')
    names = content.get("files", [])
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        raise SkillLoadError(path, "files must be a list of paths.")
    skill_directory = path.parent.parent.resolve()
    for name in names:
        # A third-party skill's sample must not pass it a file from elsewhere on this machine.
        file_path = (path.parent / encode_path(name)).resolve()
        if not file_path.is_file() or not file_path.is_relative_to(skill_directory):
            raise SkillLoadError(path, f'there is no file "{name}" beside it, within the skill.')
    return Sample(path=path, content=content)


def _extract_outcome(result: Result, include_stdout: bool) -> dict[str, Any]:
    """Return `result` in the form of a sample's expectation."""
    outcome: dict[str, Any] = {"error": result.error.code} if result.error else {"output": result.data}
    if include_stdout:
        outcome["stdout"] = result.stdout
    return outcome


def _format_for_diff(value: Any) -> str:
    """Return canonical JSON text, in which 1.0 equals 1 but true does not, with each line of a string on its own."""

    def parse_float(text: str) -> float:
        number = float(text)
        return int(number) if number.is_integer() else number

    normalized = json.loads(json.dumps(value), parse_float=parse_float)
    return json.dumps(normalized, indent=2, sort_keys=True, ensure_ascii=False).replace("\\n", "\\n\n")
