"""A skill's files: reading them from a directory, and their compressed form in Redis."""

import hashlib
import os
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path

import msgspec

from skillq.catalog.diagnostics import Diagnostic, SkillLoadError
from skillq.catalog.path_encoding import decode_path
from skillq.limits import MAX_BUNDLE_FILES, MAX_BUNDLE_MB, MB

IGNORED_NAMES = {".git", ".hg", ".skillq", ".venv", "__pycache__", "__MACOSX", ".DS_Store", "Thumbs.db"}
IGNORED_NAMES |= {".mypy_cache", ".pytest_cache", ".ruff_cache", ".ipynb_checkpoints"}


class Bundle(msgspec.Struct):
    files: dict[str, bytes]
    """By path, relative to the skill's directory."""
    imports: dict[str, list[str]] = {}
    """The modules that each Python file imports."""
    instructions: str = ""
    """SKILL.md without its front matter."""

    def compute_digest(self, name: str) -> str:
        """Return the identity of the skill version that has these files and the name `name`."""
        content = msgspec.msgpack.encode([name, sorted(self.files.items())])
        return hashlib.sha256(content).hexdigest()[:32]

    def to_bytes(self) -> bytes:
        return zlib.compress(msgspec.msgpack.encode(self), 1)

    @classmethod
    def from_bytes(cls, packed: bytes) -> "Bundle":
        return msgspec.msgpack.decode(zlib.decompress(packed), type=cls)


def read_files(directory: Path, root: Path, warn: Callable[[Diagnostic], None], omit: str = "") -> dict[str, bytes]:
    """Return the files under `directory`, except its subdirectory `omit`. Raises SkillLoadError if they are too large.

    A file that may hold secrets, or a link that leads outside `root`, is excluded and passed to `warn`.
    """

    def walk_directory(current: Path, prefix: str, ancestors: tuple[Path, ...]) -> Iterator[tuple[str, Path]]:
        """Yield the relative name and the path of each entry. `ancestors` are real paths, to stop at link cycles."""
        for entry in sorted(os.scandir(current), key=lambda entry: entry.name):
            path = Path(entry.path)
            name = prefix + decode_path(entry.name)
            if entry.name in IGNORED_NAMES or name == omit:
                continue
            if reason := _find_exclusion_reason(entry, root):
                warn(Diagnostic(str(path), f"left out: {reason}."))
            elif not entry.is_dir():
                yield name, path
            elif (real_path := path.resolve()) not in ancestors:
                yield name, path
                yield from walk_directory(path, f"{name}/", (*ancestors, real_path))

    files: dict[str, bytes] = {}
    remaining_bytes = MAX_BUNDLE_MB * MB
    for entry_count, (name, path) in enumerate(walk_directory(directory, "", (directory.resolve(),))):
        # Directories count too, because links can multiply them without adding a file.
        if entry_count > 2 * MAX_BUNDLE_FILES or len(files) == MAX_BUNDLE_FILES:
            raise SkillLoadError(directory, f"has more than {MAX_BUNDLE_FILES:,} files.")
        if path.is_file():
            remaining_bytes -= path.stat().st_size
            if remaining_bytes < 0:
                raise SkillLoadError(directory, f"holds more than {MAX_BUNDLE_MB} MB. Pass large files with each job.")
            files[name] = path.read_bytes()
    return files


def find_link_problem(link: Path, root: Path) -> str | None:
    """Return why the symbolic link `link` must not be followed, or None if it leads to a public file under `root`."""
    if not os.path.exists(link):
        return "the link's target does not exist"
    target = link.resolve()
    if not target.is_relative_to(root):
        return "the link leads outside the published directory"
    if IGNORED_NAMES & set(target.relative_to(root).parts) or target.name == ".env":
        return "the link leads to a private file"
    return None


def _find_exclusion_reason(entry: os.DirEntry[str], root: Path) -> str | None:
    if entry.name == ".env" or (entry.name.startswith(".env.") and not entry.name.endswith(("example", "sample"))):
        return "it may hold secrets"
    if decode_path(entry.name).encode() != entry.name.encode(errors="surrogateescape"):
        return "its name is not UTF-8"
    return find_link_problem(Path(entry.path), root) if entry.is_symlink() else None
