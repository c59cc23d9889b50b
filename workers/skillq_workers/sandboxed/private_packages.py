"""Find the operator's own code among the files that a sandbox can read, so that it can be masked.

A distribution is private if it provides one of the worker's `modules`, or was installed from a path, URL or repository.
"""

import contextlib
import csv
import functools
import glob
import importlib.machinery
import importlib.metadata
import json
import os
import site
import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import unquote, urlsplit

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

_SETTINGS_PATTERNS = (".env", ".env.*", "skillq.toml")


@dataclass(frozen=True)
class HiddenCode:
    paths: tuple[str, ...]
    """Parents come before their children."""
    distribution_by_module: dict[str, str]
    """For each hidden top-level module, the name that a grant must list to show it."""
    private_distributions: frozenset[str]
    """Includes the granted ones. A package index may have an unrelated project under such a name."""


class _Distribution:
    def __init__(self, metadata_directory: Path) -> None:
        self._metadata = importlib.metadata.PathDistribution(metadata_directory)
        self.site_directory = metadata_directory.parent
        self.name: str = canonicalize_name(metadata_directory.stem.partition("-")[0])
        self.origin_url = ""
        # conda records each package's build directory as its origin.
        origin = self._metadata.read_text("direct_url.json")
        if origin and "conda" not in (self._metadata.read_text("INSTALLER") or ""):
            self.origin_url = json.loads(origin)["url"]

    @functools.cached_property
    def files(self) -> list[str]:
        """Paths relative to `site_directory`. Metadata without a RECORD lists only top-level modules."""
        if record := self._metadata.read_text("RECORD"):
            return [row[0] for row in csv.reader(record.splitlines()) if row]
        modules = (self._metadata.read_text("top_level.txt") or "").split()
        return [name for module in modules for name in (f"{module}.py", f"{module}/__init__.py")]

    @functools.cached_property
    def top_level_modules(self) -> set[str]:
        names = {path.partition("/")[0].partition(".")[0] for path in self.files if path.endswith((".py", ".so"))}
        return names - {""}

    @functools.cached_property
    def requirements(self) -> list[Requirement]:
        requirements = []
        for line in self._metadata.requires or ():
            with contextlib.suppress(InvalidRequirement):
                requirements.append(Requirement(line))
        return requirements

    def provides_module(self, module: str) -> bool:
        stem = module.replace(".", "/")
        return any(path.startswith((f"{stem}/", f"{stem}.")) for path in self.files)


def find_hidden_code(modules: Sequence[str], granted: Iterable[str], project_directory: Path) -> HiddenCode:
    """Return what to mask for a skill whose grant lists the distribution names `granted`."""
    site_times = tuple((path, path.stat().st_mtime_ns) for path in _list_site_directories())
    distributions, private = _find_private_distributions(site_times, tuple(modules))
    granted_names = _add_required_names(set(granted), distributions)
    hidden = [distribution for distribution in private if distribution.name not in granted_names]

    paths = {path for directory, _ in site_times for pattern in _SETTINGS_PATTERNS for path in directory.glob(pattern)}
    if hidden:
        paths.update(_find_owned_paths(hidden, [other for other in distributions if other not in hidden]))
    distribution_by_module = {module: owner.name for owner in hidden for module in owner.top_level_modules}
    # An application that was copied into place, or is imported from its source tree, has no file list.
    for module in modules:
        top_level = module.partition(".")[0]
        is_installed = any(distribution.provides_module(module) for distribution in private)
        if not is_installed and top_level != "skillq" and canonicalize_name(top_level) not in granted_names:
            paths.update(_locate_module(top_level, sys.path))
            distribution_by_module.setdefault(top_level, top_level)
    if (project_directory / "skillq.toml").exists():
        paths.add(project_directory)
    return HiddenCode(
        paths=tuple(sorted({os.path.realpath(path) for path in paths})),
        distribution_by_module=distribution_by_module,
        private_distributions=frozenset(distribution.name for distribution in private),
    )


def _list_site_directories() -> list[Path]:
    """Return the package directories of this Python and of the system's Pythons."""
    paths = [*site.getsitepackages(), site.getusersitepackages()]
    for prefix in (glob.escape(sys.base_prefix), "/usr", "/usr/local"):
        paths += glob.glob(f"{prefix}/lib*/python3*/*-packages")
    return sorted({Path(path).resolve() for path in paths if os.path.isdir(path)})


@functools.lru_cache(maxsize=1)
def _find_private_distributions(
    site_times: tuple[tuple[Path, int], ...], modules: tuple[str, ...]
) -> tuple[list[_Distribution], list[_Distribution]]:
    """Return all distributions, and the private ones. The modification times in `site_times` invalidate the cache."""
    distributions = [_Distribution(path) for directory, _ in site_times for path in directory.glob("*.*-info")]
    directories = [str(directory) for directory, _ in site_times]
    installed_modules = [module for module in modules if any(_locate_module(module.partition(".")[0], directories))]
    private = [
        distribution
        for distribution in distributions
        if distribution.name != "skillq"
        and (distribution.origin_url or any(map(distribution.provides_module, installed_modules)))
    ]
    if private:  # An image may install every wheel from a local directory, including those that skillq needs.
        own = [distribution for distribution in distributions if distribution.name == "skillq"]
        names: set[str] = {canonicalize_name(item.name) for distribution in own for item in distribution.requirements}
        public_names = _add_required_names(names, distributions)
        private = [distribution for distribution in private if distribution.name not in public_names]
    return distributions, private


def _add_required_names(names: set[str], distributions: list[_Distribution]) -> set[str]:
    """Return `names` and everything that they require, transitively and without extras."""
    required_names = {
        canonicalize_name(requirement.name)
        for distribution in distributions
        if distribution.name in names
        for requirement in distribution.requirements
        if requirement.marker is None or requirement.marker.evaluate({"extra": ""})
    }
    return names if required_names <= names else _add_required_names(names | required_names, distributions)


def _find_owned_paths(hidden: list[_Distribution], visible: list[_Distribution]) -> Iterator[Path]:
    """Yield, for each file of `hidden`, the outermost directory that no `visible` distribution shares, or the file."""
    for distribution in hidden:
        directory = distribution.site_directory
        top_levels = {path.partition("/")[0] for path in distribution.files}
        shared = {
            parent
            for other in visible
            if other.site_directory == directory
            for path in other.files
            if path.partition("/")[0] in top_levels
            for parent in Path(path).parents
        }
        for path in map(Path, distribution.files):
            candidates = [] if path.is_absolute() or path.parts[0] in ("..", "__pycache__") else path.parents[-2::-1]
            owned = next((parent for parent in candidates if parent not in shared), path)
            yield directory / owned
            if owned.suffix == ".py":
                yield from _locate_bytecode(directory / owned)
        if distribution.origin_url.startswith("file:"):  # The source tree of an editable installation.
            yield Path(unquote(urlsplit(distribution.origin_url).path))


def _locate_module(name: str, search_path: list[str]) -> Iterator[Path]:
    """Yield the directories or files of the top-level module `name`, without importing it."""
    spec = importlib.machinery.PathFinder.find_spec(name, search_path)
    if spec and spec.origin and spec.submodule_search_locations is None:
        yield Path(spec.origin)
        yield from _locate_bytecode(Path(spec.origin))
    elif spec:
        yield from (path for directory in search_path if (path := Path(directory, name)).is_dir())


def _locate_bytecode(source: Path) -> Iterator[Path]:
    return source.parent.glob(f"__pycache__/{glob.escape(source.stem)}.*.pyc")
