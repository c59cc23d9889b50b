"""Paths into a skill's own directory, as instructions and callers write them."""

import posixpath

SKILL_DIRECTORY = "/skill"
DIRECTORY_VARIABLE = "CLAUDE_SKILL_DIR"


def expand_skill_directory(text: str) -> str:
    """Replace `${CLAUDE_SKILL_DIR}` and `$CLAUDE_SKILL_DIR/` with the directory that a sandbox mounts the skill on."""
    text = text.replace(f"${{{DIRECTORY_VARIABLE}}}", SKILL_DIRECTORY)
    return text.replace(f"${DIRECTORY_VARIABLE}/", f"{SKILL_DIRECTORY}/")


def to_bundle_path(path: str) -> str:
    """Return `path` relative to the skill's root. It may start with `/skill` or `${CLAUDE_SKILL_DIR}`."""
    return posixpath.normpath(expand_skill_directory(path)).removeprefix(f"{SKILL_DIRECTORY}/")
