"""Publish over HTTP: upload the loaded skills as a zip archive, and map the server's diagnostics to local paths.

The server loads the archive itself, and trusts nothing that the client derived from the files.
"""

import dataclasses
import functools
import io
import os
import zipfile
from collections.abc import Mapping
from pathlib import PurePath, PurePosixPath
from typing import Any

from skillq.api import endpoints
from skillq.api.messages import PublishParams
from skillq.catalog.diagnostics import Diagnostic
from skillq.catalog.manifest import FUNCTIONS_SOURCE
from skillq.http_client.endpoint_calls import call_endpoint
from skillq.loaders.skill_collection import SkillCollection
from skillq.loaders.skill_directory import find_document_name
from skillq.loaders.sources import load_zip
from skillq.releases.publishing import PublishReport
from skillq.storage.operations import Operation, RunInThread


def publish_skills(collections: Mapping[str, SkillCollection], options: Mapping[str, Any]) -> Operation[PublishReport]:
    """Publish each of `collections` under its source, with `options` as the fields of `PublishParams`.

    Functions are skipped, because workers register them.
    """
    report = PublishReport()
    for source, collection in collections.items():
        report.refused += collection.errors
        report.warnings += collection.notes
        if source == FUNCTIONS_SOURCE or not collection.skills:
            continue
        query = PublishParams(source=source, namespace=collection.namespace, **options)
        if collection.errors:  # A skill that failed to load is not in the archive, and must not be pruned.
            query.prune = False
        archive, local_paths = _build_archive(collection)
        response = yield from call_endpoint(endpoints.PUBLISH_SKILLS, query=query, body=archive)
        archive_notes = yield from _list_archive_notes(collection, archive)
        report.skills += response.skills
        report.removed += response.removed
        report.refused += [_localize_path(error, local_paths) for error in response.refused]
        report.warnings += [
            _localize_path(warning, local_paths) for warning in response.warnings if warning not in archive_notes
        ]
    return report


def _build_archive(collection: SkillCollection) -> tuple[bytes, dict[str, str]]:
    """Return a zip file with one directory for each skill, and each skill's local path by its path in the archive."""
    local_paths = {}
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for index, skill in enumerate(collection.skills):
            directory = f"{index}/{PurePath(os.path.abspath(skill.path)).name}"
            local_paths[f"{directory}/workflow.yaml" if skill.manifest.flow else directory] = skill.path
            for name, content in skill.bundle.files.items() if skill.bundle else ():
                archive.writestr(f"{directory}/{name}", content)
    return buffer.getvalue(), local_paths


def _list_archive_notes(collection: SkillCollection, archive: bytes) -> Operation[list[Diagnostic]]:
    """Return the notes that the server reports only because of the layout of `archive`.

    A skill inside another skill's directory is in the archive twice, so the server's loader notes a duplicate that the
    user does not have. Loading the archive here produces the same notes.
    """
    paths = (PurePosixPath(name) for skill in collection.skills if skill.bundle for name in skill.bundle.files)
    if not find_document_name(path.name for path in paths if len(path.parts) > 1):
        return []
    loaded: SkillCollection = yield RunInThread(functools.partial(load_zip, archive, collection.namespace))
    return loaded.notes


def _localize_path(diagnostic: Diagnostic, local_paths: dict[str, str]) -> Diagnostic:
    """Return `diagnostic` with its path in the archive replaced by the corresponding one of `local_paths`."""
    for archive_path, local_path in local_paths.items():
        if f"{diagnostic.path}/".startswith(f"{archive_path}/"):
            return dataclasses.replace(diagnostic, path=local_path + diagnostic.path.removeprefix(archive_path))
    return diagnostic
