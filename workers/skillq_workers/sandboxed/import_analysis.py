"""Find the modules that an entry point imports, so that they can be loaded before a job arrives."""

import importlib.machinery
import site
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import PurePosixPath

from skillq.catalog.bundle import Bundle

_MODULES_WITH_SIDE_EFFECTS = {"antigravity", "this", "idlelib", "turtledemo", "test", "site", "readline", "rlcompleter"}
_SKILLQ_HELPER_MODULES = ("skillq.tables", "skillq.web")  # These are preloaded like the standard library.
_MAX_PRELOADED_MODULES = 200
# The modules that each module imports on first use. Without preloading, every job would import them again.
_LAZY_IMPORTS = {
    "argparse": ("shutil", "locale", "textwrap"),
    "concurrent.futures": ("concurrent.futures.thread",),
    "csv": ("encodings.utf_8_sig",),
    "datetime": ("_strptime",),
    "http.client": ("encodings.idna",),
    "urllib.request": ("encodings.idna",),
    "zipfile": ("encodings.cp437",),
    "skillq.tables": ("encodings.utf_8_sig", "_strptime"),
    "skillq.web": ("encodings.idna",),
}


@dataclass
class ImportSet:
    sources: list[str] = field(default_factory=list)
    """The entry point, and the files of the bundle that it imports, directly or indirectly."""
    stdlib: set[str] = field(default_factory=set)
    installed: set[str] = field(default_factory=set)
    """The third-party modules that exist on the search path."""
    third_party: set[str] = field(default_factory=set)
    """The top-level modules that belong neither to the bundle nor to Python, whether or not they are installed."""


def trace_imports(
    bundle: Bundle, entry: str, extra_modules: Sequence[str] = (), extra_path: Sequence[str] = ()
) -> ImportSet:
    """Return what the file `entry` of `bundle` imports, without importing anything.

    `extra_modules` are treated as imports of `entry`, for code that imports dynamically. Installed modules are searched
    in `extra_path` and in the worker's site directories.
    """
    imports = ImportSet(sources=[entry])
    import_roots = [PurePosixPath(entry).parent, PurePosixPath()]
    search_path = [*extra_path, *site.getsitepackages(), site.getusersitepackages()]
    for source in imports.sources:  # The loop appends to this list.
        for module in [*bundle.imports.get(source, ()), *(extra_modules if source == entry else ())]:
            if bundle_files := list(_find_bundle_files(bundle, module, import_roots, source)):
                imports.sources += [name for name in bundle_files if name not in imports.sources]
                continue
            top_level = module.partition(".")[0]
            is_full = len(imports.stdlib | imports.installed) >= _MAX_PRELOADED_MODULES
            if not top_level or top_level in _MODULES_WITH_SIDE_EFFECTS or "__" in module or is_full:
                continue
            if top_level in sys.stdlib_module_names or module in _SKILLQ_HELPER_MODULES:
                imports.stdlib.update([module, *_LAZY_IMPORTS.get(module, ())])
            elif top_level != "skillq" and not _is_bundle_package(bundle, top_level, import_roots):
                imports.third_party.add(top_level)
                if _is_module_installed(module, search_path):
                    imports.installed.add(module)
    return imports


def index_modules(bundle: Bundle) -> dict[str, str]:
    """Return the path of each module and directory of Python files in `bundle`, by its case-folded name."""
    paths: dict[str, str] = {}
    for source in map(PurePosixPath, bundle.files):
        if source.suffix in (".py", ".pyc", ".pyx", ".so"):
            for path in (source, *source.parents[:-1]):
                paths.setdefault(path.name.partition(".")[0].casefold(), str(path))
    return paths


def _find_bundle_files(bundle: Bundle, module: str, import_roots: list[PurePosixPath], importer: str) -> Iterator[str]:
    """Yield the files of `bundle` that run when the file `importer` imports `module`, which may be relative."""
    parts = module.lstrip(".").split(".")
    if relative_level := len(module) - len(module.lstrip(".")):
        import_roots = list(PurePosixPath(importer).parents)[relative_level - 1 : relative_level]
    for root in import_roots:
        for depth in range(1, len(parts) + 1):
            stem = root.joinpath(*parts[:depth])
            yield from (name for name in (f"{stem}.py", f"{stem}/__init__.py") if name in bundle.files)


def _is_bundle_package(bundle: Bundle, name: str, import_roots: list[PurePosixPath]) -> bool:
    """Return whether `bundle` has a directory `name` with Python files, which imports as a namespace package."""
    return any(path.startswith(f"{root / name}/") for root in import_roots for path in bundle.imports)


def _is_module_installed(module: str, search_path: list[str]) -> bool:
    """Return whether `module` exists on `search_path`, without importing its parent packages."""
    for part in module.split("."):
        spec = importlib.machinery.PathFinder.find_spec(part, search_path)
        if spec is None:
            return False
        locations = spec.submodule_search_locations
        # Iterating over a namespace package's locations would look its parent up in sys.modules.
        search_path = list(getattr(locations, "_path", locations) or ())
    return True
