"""Detect edited files, and keep the local catalog equal to the skills on disk."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from skillq.catalog import catalog_queries
from skillq.catalog.bundle import IGNORED_NAMES
from skillq.catalog.manifest import LOCAL_SOURCE, STARTERS_SOURCE
from skillq.config import Config
from skillq.loaders.skill_collection import get_starters_directory, load_collection
from skillq.releases import publishing
from skillq.storage.operations import Operation


class FileSignature(NamedTuple):
    path: str
    ctime_ns: int
    size: int


def read_file_signatures(paths: Iterable[str | Path]) -> list[FileSignature]:
    """Return a list that differs from an earlier one if any file at or under `paths` has changed."""
    return [signature for path in paths for signature in _iter_signatures(str(path), follow_symlink=True)]


def _iter_signatures(path: str, follow_symlink: bool = False) -> Iterator[FileSignature]:
    try:
        status = os.stat(path)
        if not os.path.isdir(path):
            yield FileSignature(path, status.st_ctime_ns, status.st_size)
        elif follow_symlink or not os.path.islink(path):
            for name in os.listdir(path):
                if name not in IGNORED_NAMES:
                    yield from _iter_signatures(f"{path}/{name}")
    except OSError:
        return


def sync_catalog(skill_directories: list[Path], config: Config) -> Operation[list[str]]:
    """Publish the starter skills and those in `skill_directories`. Return a message for each rejected skill.

    A skill is also rejected if a misspelt grant pattern in `config` would leave it without its guards.
    A rejected skill is removed from the catalog, so that its last valid version cannot be mistaken for the edit.
    """
    starters_directory = get_starters_directory()
    collection = load_collection(path for path in skill_directories if path.resolve() != starters_directory.resolve())
    manifests = yield from catalog_queries.list_manifests()
    other_names = {manifest.name for manifest in manifests if manifest.source not in (STARTERS_SOURCE, LOCAL_SOURCE)}
    local_names = {skill.manifest.name for skill in collection.skills}
    starters = load_collection([starters_directory])
    used_names = other_names | local_names
    starters.skills = [skill for skill in starters.skills if skill.manifest.name not in used_names]
    config.check_grant_patterns([collection], [*other_names, *(skill.manifest.name for skill in starters.skills)])

    # Before publishing, so that no workflow is validated against a skill that was deleted from disk.
    yield from remove_skills_except(LOCAL_SOURCE, keep={skill.manifest.name for skill in collection.skills})
    report = yield from publishing.publish_skills(
        {STARTERS_SOURCE: starters, LOCAL_SOURCE: collection}, take_over=True, replace=True, protect=False
    )
    for source in (LOCAL_SOURCE, STARTERS_SOURCE):
        yield from remove_skills_except(source, keep={skill.name for skill in report.skills})
    starter_paths = {skill.path for skill in starters.skills}
    return [str(diagnostic) for diagnostic in report.refused if diagnostic.path not in starter_paths]


def remove_skills_except(source: str, keep: set[str]) -> Operation[None]:
    """Remove the skills that `source` published, except those whose names are in `keep`."""
    manifests = yield from catalog_queries.list_manifests()
    names = [manifest.name for manifest in manifests if manifest.source == source and manifest.name not in keep]
    yield from publishing.remove_skills(names, protect=False)
