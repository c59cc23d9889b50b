"""Load a skill collection from a source: a directory, a workflow file, a zip file or a git repository.

Each source has a name, which the catalog stores so that one source cannot replace another's skills by accident.
"""

import dataclasses
import os
import re
import stat
import subprocess
import tempfile
import zipfile
import zlib
from pathlib import Path, PurePosixPath

from skillq.catalog.diagnostics import Diagnostic
from skillq.catalog.manifest import NAME_PATTERN, STARTERS_SOURCE
from skillq.catalog.path_encoding import decode_path, encode_path
from skillq.errors import SkillqError
from skillq.limits import MB
from skillq.loaders.skill_collection import SkillCollection, get_starters_directory, load_collection
from skillq.loaders.workflow_file import is_yaml
from skillq.text import decode_utf8

MAX_ARCHIVE_MB = 1024
MAX_ARCHIVE_FILES = 100_000
_MAX_COMPRESSION_RATIO = 100
_MAX_LINK_TARGET_BYTES = 4096
_CLONE_TIMEOUT_S = 300
_GIT_URL = re.compile(
    r"(?:git\+)?(?P<url>(?:https?|ssh|git|file)://\S+?|[\w.-]+@[\w.-]+:\S+?)(?:#(?P<branch>[\w./-]+))?"
)


def load_source(source: str, namespace: str | None = None, allow_empty: bool = False) -> tuple[SkillCollection, str]:
    """Return the skills of `source` (a path, a git URL or `starters`), and the source name for the catalog.

    Raises SKILL_NOT_FOUND if it has none, unless `allow_empty`.
    """
    if namespace is not None and not re.fullmatch(NAME_PATTERN, namespace):
        raise SkillqError("INVALID_INPUT", f"A namespace takes letters, digits and . _ - only, got {namespace!r:.60}.")
    path = Path(encode_path(source)).expanduser()
    if source == STARTERS_SOURCE and not path.exists():
        path = get_starters_directory()
    if path.name.lower() == "skill.md":
        path = path.parent
    if path.is_dir() or (is_yaml(path.name) and path.is_file()):
        collection = load_collection([path], namespace)
        source_name = get_directory_source(path)
    else:
        with tempfile.TemporaryDirectory(prefix="skillq-") as temporary_directory:
            directory, source_name, skipped = _fetch_source(source, path, Path(temporary_directory))
            collection = load_collection([directory], namespace)
            collection.notes += skipped
            _replace_path_prefix(collection, str(directory), source_name)
    if not (collection.skills or collection.errors or allow_empty):
        raise SkillqError("SKILL_NOT_FOUND", f"{source_name} holds no SKILL.md and no workflow.")
    return collection, decode_path(f"{source_name} as {namespace}" if namespace else source_name)


def load_zip(content: bytes, namespace: str | None) -> SkillCollection:
    """Load the zip file `content`, a request body. The paths in diagnostics are relative to the archive's root."""
    with tempfile.TemporaryDirectory(prefix="skillq-") as temporary_directory:
        path = Path(temporary_directory).resolve() / "upload.zip"
        path.write_bytes(content)
        try:
            collection, _ = load_source(str(path), namespace)
        except SkillqError as error:
            raise SkillqError(error.code, error.message.replace(str(path), "The body")) from None
    _replace_path_prefix(collection, f"{path}/", "")
    _replace_path_prefix(collection, str(path), ".")
    return collection


def get_directory_source(directory: Path) -> str:
    """Return the source name of `directory`. In a git checkout it is based on `origin`, so every clone shares it."""
    directory = directory.resolve()
    if directory == get_starters_directory().resolve():
        return STARTERS_SOURCE
    for ancestor in (directory, *directory.parents):
        git_config = ancestor / ".git" / "config"
        if not git_config.is_file():
            continue
        origin = re.search(r'\[remote "origin"\][^\[]*?\burl *= *(\S+)', decode_utf8(git_config.read_bytes()))
        if origin is None:
            break
        source_name = f"{_normalize_repository_url(origin[1])}/{directory.relative_to(ancestor)}"
        return decode_path(source_name.removesuffix("/."))
    return decode_path(directory)


def _normalize_repository_url(url: str) -> str:
    """Return HOST/PATH, which is the same for the https and ssh forms of `url` and has no credentials."""
    return re.sub(r"^(\w+://)?([^/]*@)?", "", url).replace(":", "/").removesuffix("/").removesuffix(".git")


def _fetch_source(source: str, path: Path, temporary_directory: Path) -> tuple[Path, str, list[Diagnostic]]:
    """Clone or extract `source`. Return its directory, its source name, and the entries that were skipped."""
    if git_url := _GIT_URL.fullmatch(source):
        source_name = _normalize_repository_url(git_url["url"])
        directory = temporary_directory / (PurePosixPath(source_name).name.strip(".") or "skills")
        _clone_repository(git_url["url"], git_url["branch"], directory, source_name)
        return directory, source_name, []
    if not path.is_file():
        raise SkillqError("INVALID_INPUT", f"There is no directory or file {source}.")
    directory = temporary_directory / (path.stem.strip(".") or "skills")
    try:
        with zipfile.ZipFile(path) as archive:
            return directory, str(path.resolve()), _extract_archive(archive, directory, path)
    except (zipfile.BadZipFile, zlib.error, OSError, RuntimeError, NotImplementedError, EOFError, ValueError) as error:
        message = f"{source} is not a directory, a git URL or a readable zip file: {error}."
        raise SkillqError("INVALID_INPUT", message) from None


def _clone_repository(url: str, branch: str | None, directory: Path, source_name: str) -> None:
    """Make a shallow clone of `url` in `directory`. Errors show `source_name`, because `url` may hold credentials."""
    argv = ["git", "clone", "--quiet", "--depth=1"]
    if branch:
        argv.append(f"--branch={branch}")
    argv += ["--", url, str(directory)]
    environment = os.environ | {"GIT_TERMINAL_PROMPT": "0", "GIT_LFS_SKIP_SMUDGE": "1"}
    try:
        process = subprocess.run(argv, capture_output=True, text=True, env=environment, timeout=_CLONE_TIMEOUT_S)
    except FileNotFoundError:
        raise SkillqError("MISSING_DEPENDENCY", "Publishing from a URL needs git. Install it.") from None
    except subprocess.TimeoutExpired:
        raise SkillqError("TIMEOUT", f"Cloning {source_name} took more than {_CLONE_TIMEOUT_S} s.") from None
    if process.returncode:
        stderr_without_credentials = re.sub(r"://[^/\s]*@", "://", " ".join(process.stderr.split()))
        raise SkillqError("INVALID_INPUT", f"Cannot clone {source_name}: {stderr_without_credentials}")


def _extract_archive(archive: zipfile.ZipFile, directory: Path, archive_path: Path) -> list[Diagnostic]:
    """Extract `archive` into the new `directory`, and return the entries that were skipped. Raises TOO_LARGE."""
    entries = archive.infolist()
    total_bytes = sum(entry.file_size for entry in entries)  # zipfile never reads past an entry's declared size.
    max_bytes = min(MAX_ARCHIVE_MB * MB, 16 * MB + _MAX_COMPRESSION_RATIO * archive_path.stat().st_size)
    if len(entries) > MAX_ARCHIVE_FILES or total_bytes > max_bytes:
        raise SkillqError(
            "TOO_LARGE",
            f"{archive_path.name} unpacks to {total_bytes // MB:,} MB in {len(entries):,} files. The limits are "
            f"{MAX_ARCHIVE_MB:,} MB, {_MAX_COMPRESSION_RATIO} times its own size, and {MAX_ARCHIVE_FILES:,} files.",
        )
    directory.mkdir()
    skipped = []
    links = []
    for entry in entries:
        entry.filename = encode_path(entry.filename.replace("\\", "/"))  # Some Windows tools write backslashes.
        name = PurePosixPath(entry.filename)
        unix_mode = entry.external_attr >> 16
        if name.is_absolute() or ".." in name.parts:
            path = f"{archive_path.resolve()}/{name}"
            skipped.append(Diagnostic(path, "skipped: the path leads outside the archive."))
        elif stat.S_ISLNK(unix_mode) and entry.file_size < _MAX_LINK_TARGET_BYTES:
            links.append((directory / name, os.fsdecode(archive.read(entry))))
        else:
            archive.extract(entry, directory)
    # Links are created last, and never beneath another link, so that nothing is written through one.
    for link, target in links:
        is_beneath_link = link.parent.resolve() != directory.resolve() / link.parent.relative_to(directory)
        if not is_beneath_link and "\0" not in target:
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(target)
    return skipped


def _replace_path_prefix(collection: SkillCollection, old_prefix: str, new_prefix: str) -> None:
    """Replace a temporary path with `new_prefix` in the skill paths and diagnostics of `collection`."""
    decoded_prefix = decode_path(old_prefix)  # Diagnostics hold decoded paths.
    for diagnostics in (collection.errors, collection.notes, *(skill.warnings for skill in collection.skills)):
        diagnostics[:] = [
            dataclasses.replace(
                diagnostic,
                path=diagnostic.path.replace(decoded_prefix, new_prefix),
                message=diagnostic.message.replace(decoded_prefix, new_prefix),
            )
            for diagnostic in diagnostics
        ]
    for skill in collection.skills:
        skill.path = skill.path.replace(old_prefix, new_prefix)
