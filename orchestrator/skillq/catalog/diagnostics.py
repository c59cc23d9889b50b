"""An error or a warning about a skill, with its file and line."""

from dataclasses import dataclass
from pathlib import Path

from skillq.catalog.path_encoding import decode_path


@dataclass(frozen=True)
class Diagnostic:
    path: str
    message: str
    line: int | None = None

    def __post_init__(self) -> None:
        # A path from the operating system can hold surrogate escapes, which JSON output cannot.
        object.__setattr__(self, "path", decode_path(self.path))
        object.__setattr__(self, "message", decode_path(self.message))

    def __str__(self) -> str:
        location = f"{self.path}:{self.line}" if self.line else self.path
        return f"{location}: {self.message}"


class SkillLoadError(Exception):
    """One skill cannot be loaded. The loader records `diagnostic` and continues with the others."""

    def __init__(self, path: Path | str, message: str, line: int | None = None) -> None:
        self.diagnostic = Diagnostic(str(path), message, line)
        super().__init__(str(self.diagnostic))
