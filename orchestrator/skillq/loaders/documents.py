"""Checks and helpers for the files that an author writes by hand: SKILL.md, workflows, schema.json and samples."""

import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from skillq.catalog.diagnostics import SkillLoadError
from skillq.limits import MAX_DOCUMENT_MB, MB


def check_document_size(path: Path | str, content: bytes) -> None:
    """Raise SkillLoadError if `content`, which was read from `path`, is larger than MAX_DOCUMENT_MB."""
    if len(content) > MAX_DOCUMENT_MB * MB:
        raise SkillLoadError(path, f"is larger than {MAX_DOCUMENT_MB} MB.")


def build_json_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """An `object_pairs_hook` that raises ValueError where a repeated key would replace another value."""
    members: dict[str, Any] = {}
    for key, value in pairs:
        if key in members and members[key] != value:
            raise ValueError(f'"{key:.100}" appears twice in one object')
        members[key] = value
    return members


def find_json_line(content: bytes, path: Iterable[str | int]) -> int:
    """Return the approximate line of `path` in the JSON `content`, by searching for each of its keys in turn."""
    position = 0
    for key in path:
        key_pattern = re.compile(re.escape(json.dumps(str(key), ensure_ascii=False).encode()) + rb"\s*:")
        if match := key_pattern.search(content, position):
            position = match.end()
    return content.count(b"\n", 0, position) + 1
