"""Collect a skill's package dependencies. Only names and versions are allowed: no URLs, paths or pip options."""

import re
import tomllib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from packaging.requirements import InvalidRequirement, Requirement

from skillq.catalog.bundle import Bundle
from skillq.catalog.diagnostics import Diagnostic, SkillLoadError
from skillq.text import decode_utf8

_INLINE_BLOCK = re.compile(rb"^# /// script\r?\n((?:#.*\n)+?)# ///\r?$", re.MULTILINE)
# An installer reads a name with one of these suffixes as a path.
_FILE_SUFFIXES = (".whl", ".zip", ".tgz", ".tar", ".gz", ".bz2", ".xz", ".zst", ".txt", ".toml", ".py", ".md")


class SkillDependencies(NamedTuple):
    shared: list[str]
    by_script: dict[str, list[str]]
    """What each script needs in addition, by its path."""


def check_requirement(text: str) -> str:
    """Return the normalized form of the requirement `text`. Raises ValueError."""
    try:
        requirement = Requirement(text)
    except InvalidRequirement:
        requirement = None
    if requirement is None or requirement.url or requirement.name.lower().endswith(_FILE_SUFFIXES):
        raise ValueError(f'"{text[:100]}" is not a package name with an optional version, such as pandas>=2')
    return str(requirement)


def collect_dependencies(
    directory: Path, bundle: Bundle, declared: list[str], strict: bool, warn: Callable[[Diagnostic], None]
) -> SkillDependencies:
    """Combine the `declared` requirements with those in the requirements.txt files and inline metadata of `bundle`.

    `strict` is for a skill with a `run` function: an invalid requirement raises SkillLoadError, and is not just passed
    to `warn`, and the only script is run.py. `directory` is the skill's path, for diagnostics.
    """

    def validate_requirements(file_name: str, entries: Iterable[tuple[int | None, str]]) -> list[str]:
        valid = []
        for line_number, text in entries:
            try:
                valid.append(check_requirement(text))
            except ValueError as error:
                if strict:
                    raise SkillLoadError(directory / file_name, f"{error}.", line_number) from None
                warn(Diagnostic(str(directory / file_name), f"ignored: {error}.", line_number))
        return valid

    # A requirements.txt applies to the scripts in and below its directory.
    by_directory = {
        PurePosixPath(name).parent: validate_requirements(name, _iterate_requirement_lines(content))
        for name, content in bundle.files.items()
        if name in ("requirements.txt", "scripts/requirements.txt")
        or (not strict and name.startswith("scripts/") and name.endswith("/requirements.txt"))
    }
    shared = validate_requirements("SKILL.md", ((None, text) for text in declared))
    shared += by_directory.pop(PurePosixPath(), [])

    by_script = {}
    for name in bundle.imports:
        try:
            inline = _read_inline_dependencies(bundle.files[name])
        except ValueError as error:
            warn(Diagnostic(str(directory / name), f"its `/// script` block is ignored: {error}."))
            inline = []
        requirements = validate_requirements(name, ((None, text) for text in inline))
        for parent in PurePosixPath(name).parents:
            requirements += by_directory.get(parent, ())
        if requirements:
            by_script[name] = sorted(set(requirements))
    if strict:
        return SkillDependencies(shared=sorted({*shared, *by_script.get("run.py", ())}), by_script={})
    return SkillDependencies(shared=sorted(set(shared)), by_script=by_script)


def _iterate_requirement_lines(content: bytes) -> Iterator[tuple[int, str]]:
    """Yield the number and text of each line of a requirements.txt, without comments, hashes and continuations."""
    for number, line in enumerate(decode_utf8(content).removeprefix("\ufeff").splitlines(), 1):
        if text := re.sub(r"(^|\s)#.*|--hash[= ]\S+|\\$", "", line).strip():
            yield number, text


def _read_inline_dependencies(source: bytes) -> list[str]:
    """Return the dependencies in the PEP 723 `/// script` block of `source`. Raises ValueError."""
    if b"/// script" not in source or not (block := _INLINE_BLOCK.search(source)):
        return []
    dependencies = tomllib.loads(re.sub(r"(?m)^# ?", "", block[1].decode())).get("dependencies", [])
    if not isinstance(dependencies, list):
        raise ValueError("dependencies must be a list")
    return [str(dependency) for dependency in dependencies]
