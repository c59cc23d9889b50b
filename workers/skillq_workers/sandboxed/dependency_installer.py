"""Install the packages that skills require, with uv.

Each distinct set of requirements is installed once, into its own directory of a cache that the workers of a machine
share. A background thread installs them when the catalog changes, so that the first job usually does not wait.
"""

import contextlib
import fcntl
import hashlib
import importlib.metadata
import logging
import math
import re
import shutil
import subprocess
import sys
import sysconfig
import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Future, wait
from dataclasses import dataclass, field
from pathlib import Path

import uv
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from skillq.auth.catalog_filter import CatalogCache
from skillq.catalog.manifest import Manifest
from skillq.errors import SkillqError
from skillq.log_formatting import log_event
from skillq_workers.sandboxed import private_packages
from skillq_workers.worker_context import WorkerContext

Requirements = tuple[str, ...]
"""Sorted requirement specifiers, such as `pandas>=2`."""

_INSTALL_TIMEOUT_S = 900
_RETRY_DELAY_AFTER_FAILURE_S = 60
_RETRY_DELAY_AFTER_OUTAGE_S = 2
_MIN_PREINSTALL_INTERVAL_S = 1
_MAX_ERROR_LENGTH = 1500
# What uv prints when a request fails. A package that the index does not have gives "No solution found" instead.
_REQUEST_FAILED_PATTERN = re.compile(
    r"Failed to fetch|error sending request|Request failed after|HTTP status server error|network timeout"
    r"|error decoding response body|error reading a body"
)
_PERMANENT_STATUS_PATTERN = re.compile(r"HTTP status client error \((?!408|429)")
_MODULE_BY_PACKAGE = {
    "beautifulsoup4": "bs4",
    "opencv-python-headless": "cv2",
    "pillow": "PIL",
    "pyjwt": "jwt",
    "pymupdf": "fitz",
    "python-dateutil": "dateutil",
    "python-docx": "docx",
    "python-dotenv": "dotenv",
    "python-pptx": "pptx",
    "pyyaml": "yaml",
    "scikit-image": "skimage",
    "scikit-learn": "sklearn",
}
_PACKAGE_BY_MODULE = {module: package for package, module in _MODULE_BY_PACKAGE.items()}


class IndexOutageError(SkillqError):
    """The package index is unreachable, so the job is tried again with backoff."""


class _RequestFailedError(Exception):
    """uv did not get an answer from the package index."""


@dataclass
class _Installation:
    result: "Future[Path | None]" = field(default_factory=Future)
    retry_at: float = math.inf
    """After a failure, the monotonic time from which the installation is attempted again."""

    def is_stale(self) -> bool:
        """Return whether the installation must be repeated, because it failed earlier or its directory was deleted."""
        if not self.result.done():
            return False
        if self.result.exception():
            return time.monotonic() >= self.retry_at
        directory = self.result.result()
        return directory is not None and not directory.exists()

    def set_error(self, error: SkillqError) -> None:
        delay_s = _RETRY_DELAY_AFTER_OUTAGE_S if error.retryable else _RETRY_DELAY_AFTER_FAILURE_S
        self.retry_at = time.monotonic() + delay_s
        self.result.set_exception(error)


def get_package_name(requirement: str) -> str:
    return canonicalize_name(Requirement(requirement).name)


def guess_module_name(requirement: str) -> str:
    """Return the top-level module that the package of `requirement` probably provides."""
    package = get_package_name(requirement)
    return _MODULE_BY_PACKAGE.get(package) or package.replace("-", "_")


def guess_package_name(module: str) -> str:
    """Return the package that probably provides `module`."""
    top_level = module.partition(".")[0]
    return _PACKAGE_BY_MODULE.get(top_level, top_level)


class DependencyInstaller:
    def __init__(self, worker: WorkerContext) -> None:
        self._worker = worker
        self._lock = threading.Lock()
        self._installations: dict[Requirements, _Installation] = {}
        self._uv_processes: set[subprocess.Popen[str]] = set()
        self._catalog_changed = threading.Event()
        threading.Thread(target=self._preinstall_on_catalog_change, daemon=True).start()

    def get_requirements(self, manifest: Manifest, *scripts: str) -> Requirements:
        """Return the requirements of `manifest`, of its `scripts` and of its grant. A version in the grant wins."""
        granted = self._worker.config.get_grant(manifest.name).dependencies
        pinned_names = {get_package_name(item) for item in granted if Requirement(item).specifier}
        declared = list(manifest.dependencies)
        for script in scripts:
            declared += manifest.script_dependencies.get(script, ())
        requirements = {*granted, *(item for item in declared if get_package_name(item) not in pinned_names)}
        if not requirements:
            return ()
        # The index may have an unrelated project under the name of one of the operator's own distributions.
        private_names = self.find_hidden_code(manifest).private_distributions
        private = {item for item in requirements if get_package_name(item) in private_names and _are_installed([item])}
        return tuple(sorted(requirements - private))

    def find_hidden_code(self, manifest: Manifest) -> private_packages.HiddenCode:
        """Return the operator's code that the sandboxes of `manifest` must not see."""
        config = self._worker.config
        granted_names = map(get_package_name, config.get_grant(manifest.name).dependencies)
        return private_packages.find_hidden_code(config.modules, granted_names, Path.cwd())

    def ensure_installed(self, requirements: Requirements, should_stop: Callable[[], bool]) -> Path | None:
        """Return the directory that has `requirements`, or None if the worker's own packages satisfy them.

        Raises SkillqError if the installation fails, or if `should_stop` returns True while waiting for it.
        """
        with self._lock:
            installation = self._installations.get(requirements)
            if installation is None or installation.is_stale():
                installation = self._installations[requirements] = _Installation()
                threading.Thread(target=self._run_installation, args=[requirements, installation], daemon=True).start()
        while not wait([installation.result], 0.05).done:
            if should_stop():
                raise SkillqError("UNAVAILABLE", "The job was stopped while its packages were being installed.")
        if error := installation.result.exception():
            raise error.with_traceback(None)  # Every job raises this object, so its traceback would grow.
        return installation.result.result()

    def schedule_preinstall(self) -> None:
        """Install, in the background, the requirements of all skills in the worker's domains."""
        self._catalog_changed.set()

    def close(self) -> None:
        for process in list(self._uv_processes):
            process.kill()

    def _preinstall_on_catalog_change(self) -> None:
        worker = self._worker
        catalog = CatalogCache()
        while self._catalog_changed.wait() and not worker.is_stopping:
            self._catalog_changed.clear()
            for manifest in worker.try_operation(catalog.list_all_skills()) or ():
                if manifest.domain in worker.domains.current and manifest.kind in ("typed", "script"):
                    self._preinstall_skill(manifest)
            time.sleep(_MIN_PREINSTALL_INTERVAL_S)

    def _preinstall_skill(self, manifest: Manifest) -> None:
        for script in ("", *manifest.script_dependencies):  # "" stands for the files without requirements of their own.
            requirements = self.get_requirements(manifest, script)
            if requirements and requirements not in self._installations and not self._worker.is_stopping:
                with contextlib.suppress(SkillqError):
                    self.ensure_installed(requirements, should_stop=lambda: self._worker.is_stopping)

    def _run_installation(self, requirements: Requirements, installation: _Installation) -> None:
        try:
            directory = None if _are_installed(requirements) else self._install_into_cache(requirements)
            installation.result.set_result(directory)
        except Exception as error:
            message = f"Cannot install {', '.join(requirements)}: {error}"
            log_event("install_failed", level=logging.WARNING, message=message)
            if isinstance(error, _RequestFailedError | subprocess.TimeoutExpired):
                installation.set_error(IndexOutageError("UNAVAILABLE", f"The package index is unreachable. {message}"))
            else:
                installation.set_error(SkillqError("MISSING_DEPENDENCY", message))

    def _install_into_cache(self, requirements: Requirements) -> Path:
        """Return the cache directory of `requirements`. A rename makes it appear only when it is complete."""
        settings = self._worker.config.dependencies
        cache_key = repr([requirements, sys.implementation.cache_tag, sysconfig.get_platform()]).encode()
        directory = Path(settings.cache).expanduser().absolute() / hashlib.sha256(cache_key).hexdigest()[:24]
        directory.parent.mkdir(parents=True, exist_ok=True)
        with directory.with_suffix(".lock").open("w") as lock_file:
            fcntl.flock(lock_file, fcntl.LOCK_EX)
            if directory.exists():
                return directory
            partial_directory = directory.with_suffix(".partial")
            shutil.rmtree(partial_directory, ignore_errors=True)
            partial_directory.mkdir()
            partial_directory.chmod(0o755)
            arguments = ["--target", str(partial_directory), "--python", sys.executable, "--only-binary", ":all:"]
            for package in settings.allow_source:
                arguments += ["--no-binary", package]
            # uv runs in the empty directory, so that it cannot mistake a package name for a relative path.
            self._run_uv_install([*arguments, "--compile-bytecode", "--", *requirements], cwd=partial_directory)
            partial_directory.rename(directory)
            log_event("installed", packages=",".join(requirements))
        return directory

    def _run_uv_install(self, arguments: list[str], cwd: Path) -> None:
        """Run `uv pip install` with `arguments`. Raise _RequestFailedError for an outage, or else RuntimeError."""
        command = [uv.find_uv_bin(), "pip", "install", "--quiet", "--color", "never", *arguments]
        with subprocess.Popen(
            command, cwd=cwd, stdin=subprocess.DEVNULL, stderr=subprocess.PIPE, encoding="utf-8", umask=0o022
        ) as process:
            self._uv_processes.add(process)
            try:
                _, stderr = process.communicate(timeout=_INSTALL_TIMEOUT_S)
            finally:
                process.kill()
                self._uv_processes.discard(process)
        if process.returncode == 0:
            return
        message = re.sub(r"://[^/\s]*@", "://", " ".join(stderr.split()))  # Removes credentials from URLs.
        if _REQUEST_FAILED_PATTERN.search(message) and not _PERMANENT_STATUS_PATTERN.search(message):
            raise _RequestFailedError(message[:_MAX_ERROR_LENGTH])
        raise RuntimeError(message[:_MAX_ERROR_LENGTH])


def _are_installed(requirements: Iterable[str]) -> bool:
    """Return whether the worker's own packages satisfy `requirements`. One with extras is never taken as satisfied."""
    for requirement in map(Requirement, requirements):
        if requirement.marker and not requirement.marker.evaluate():
            continue
        try:
            version = importlib.metadata.version(requirement.name)
        except importlib.metadata.PackageNotFoundError:
            return False
        if requirement.extras or not requirement.specifier.contains(version, prereleases=True):
            return False
    return True
