"""Builds and checks script requests: jobs whose input names a script of a skill, its arguments and its stdin."""

import base64
from collections.abc import Iterable, Sequence
from typing import Any

from skillq.catalog.manifest import Manifest
from skillq.errors import SkillqError, format_suggestion
from skillq.runtime.skill_paths import to_bundle_path

_MAX_LISTED_SCRIPTS = 20


def build_script_input(script: str, args: Sequence[Any], stdin: str | bytes) -> dict[str, Any]:
    """Return the job input that runs `script`. A str `stdin` is sent as `stdin`, and bytes as `stdin_base64`."""
    job_input: dict[str, Any] = {"script": script, "args": args if isinstance(args, str) else list(map(str, args))}
    if stdin and isinstance(stdin, bytes):
        job_input["stdin_base64"] = base64.b64encode(stdin).decode()
    elif stdin:
        job_input["stdin"] = stdin
    return job_input


def resolve_script_path(manifest: Manifest, script: str) -> str:
    """Return the path in `manifest` that `script` names. The end of a path is enough if only one script has it."""
    path = to_bundle_path(script)
    if path in manifest.scripts:
        return path
    matches = [candidate for candidate in manifest.scripts if candidate.endswith(f"/{path}")]
    if len(matches) == 1:
        return matches[0]
    hint = "" if matches else format_suggestion(path, manifest.scripts)
    if not hint:
        hint = f" It has {', '.join((matches or manifest.scripts)[:_MAX_LISTED_SCRIPTS])}."
    raise SkillqError("INVALID_INPUT", f'{manifest.name} has no script "{script:.200}".{hint}')


def check_script_request(manifest: Manifest, files: Iterable[str], requires_script: bool) -> None:
    """Raise INVALID_INPUT if one of the input `files` has a script's path, or `requires_script` and there are none."""
    if requires_script and manifest.kind != "script":
        message = f"{manifest.name} has no scripts to run. `skillq run {manifest.name}` calls it."
        raise SkillqError("INVALID_INPUT", message)
    # Scripts call each other by relative path, so a caller could otherwise run its own code with the skill's grants.
    if conflicting_names := set(files) & set(manifest.scripts):
        message = f'The file "{min(conflicting_names)}" would replace a script of {manifest.name}. Rename it.'
        raise SkillqError("INVALID_INPUT", message)
