"""Build and cache the plan for one entry point of a skill version: its packages, preloads, limits and grants."""

import functools
import logging
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

import skillq
from skillq.catalog import catalog_queries
from skillq.catalog.bundle import Bundle
from skillq.catalog.manifest import Manifest
from skillq.errors import SkillqError
from skillq.host_allowlist import Allowlist
from skillq.loaders import capability_scan
from skillq.log_formatting import log_event
from skillq_sandbox import models
from skillq_workers.execution.secret_masking import SecretMasker
from skillq_workers.sandboxed import import_analysis
from skillq_workers.sandboxed.dependency_installer import (
    DependencyInstaller,
    Requirements,
    get_package_name,
    guess_module_name,
)
from skillq_workers.sandboxed.line_endings import normalize_line_endings
from skillq_workers.sandboxed.working_files import WorkingFileSelector
from skillq_workers.worker_context import WorkerContext

_ENTRYPOINT_MODULE = "skillq.runtime.sandbox_entrypoint"
_RUNTIME_PACKAGES = (Path(skillq.__file__).parent,)
_MAY_RUN_PYTHON_PATTERN = re.compile(rb"python|\.py\b|\.sh\b|subprocess|importlib|__import__")
_MAX_CACHED_PLANS = 2000
_MAX_CACHED_BUNDLES = 4
_MAX_TMPFS_MB = 512
_MAX_PRECOMPILED_SOURCES = 300


@dataclass
class ExecutionPlan:
    program: models.ProgramSpec
    allowlist: Allowlist
    secrets: SecretMasker
    module_paths: dict[str, str]
    """The path of each module and package in the bundle, by its case-folded name."""
    hidden_modules: dict[str, str]
    """The distribution name of each top-level module that is masked for this skill."""
    hidden_imports: list[str]
    """Those of `hidden_modules` that the entry point imports."""


class ExecutionPlanCache:
    def __init__(self, worker: WorkerContext, installer: DependencyInstaller) -> None:
        self._worker = worker
        self._installer = installer
        self._plans: dict[tuple[str, str], ExecutionPlan] = {}
        self.get_bundle = functools.lru_cache(maxsize=_MAX_CACHED_BUNDLES)(self._fetch_bundle)

    def get_plan(self, manifest: Manifest, entry: str, should_stop: Callable[[], bool]) -> ExecutionPlan:
        """Return the plan for the file `entry`. This can wait for an installation, until `should_stop` returns True."""
        plan = self._plans.get((manifest.digest, entry))
        site_directory = plan.program.server_spec.site_directory if plan else None
        if plan is None or (site_directory and not site_directory.exists()):
            if len(self._plans) >= _MAX_CACHED_PLANS:
                self._plans.clear()
            plan = self._plans[manifest.digest, entry] = self._build_plan(manifest, entry, should_stop)
        return plan

    def _fetch_bundle(self, digest: str) -> Bundle:
        return self._worker.run_with_retry(lambda: catalog_queries.get_bundle(digest))

    def _build_plan(self, manifest: Manifest, entry: str, should_stop: Callable[[], bool]) -> ExecutionPlan:
        bundle = self.get_bundle(manifest.digest)
        grant = self._worker.config.get_grant(manifest.name)
        is_script = manifest.kind == "script"
        language = capability_scan.detect_language(entry, bundle.files[entry])
        # A shell script can start any other script of the skill, so it needs the packages of all of them.
        scripts = manifest.scripts if language == "shell" else [entry]
        requirements = self._installer.get_requirements(manifest, *scripts)
        site_directory = self._install_packages(manifest, bundle, entry, requirements, should_stop)

        imports = import_analysis.ImportSet()
        if language == "python":
            imports = import_analysis.trace_imports(
                bundle,
                entry,
                extra_modules=[] if is_script else [*map(guess_module_name, requirements)],
                extra_path=[str(site_directory)] if site_directory else [],
            )
        # Preloaded code runs with the fork server's privileges, so it must be what the operator installed or listed.
        granted_packages = {*map(get_package_name, grant.dependencies)}
        are_packages_trusted = site_directory is None or granted_packages.issuperset(
            map(get_package_name, requirements)
        )
        has_relative_imports = any(name.startswith(".") for name in bundle.imports.get(entry, ()))
        limits = self._worker.config.get_limits(manifest.name, manifest.limits)
        hidden_code = self._installer.find_hidden_code(manifest)
        program = models.ProgramSpec(
            key=f"{manifest.digest}/{entry}",
            server_spec=models.ForkServerSpec(
                _ENTRYPOINT_MODULE,
                _RUNTIME_PACKAGES,
                tuple(sorted(imports.installed)) if are_packages_trusted else (),
                site_directory=site_directory,
                scratch_directory=self._worker.scratch.path if limits.disk_mb > _MAX_TMPFS_MB else None,
                hidden_paths=hidden_code.paths,
            ),
            limits=limits,
            load_files=lambda: normalize_line_endings(self.get_bundle(manifest.digest).files),
            options={
                "entry": entry,
                "language": language if is_script else None,
                "package": ".".join(PurePosixPath(entry).parent.parts) if has_relative_imports else None,
                "stdlib": sorted(imports.stdlib),
                "sources": imports.sources[:_MAX_PRECOMPILED_SOURCES],
            },
            select_working_files=WorkingFileSelector(bundle, entry).select_files if is_script else None,
        )
        secrets = SecretMasker(grant.secrets)
        for name in sorted({*grant.secrets, *manifest.secrets} - secrets.values.keys()):
            reason = "not in the worker's environment" if name in grant.secrets else "not granted"
            log_event("secret_missing", level=logging.WARNING, skill=manifest.name, secret=name, reason=reason)
        return ExecutionPlan(
            program=program,
            allowlist=Allowlist(grant.network),
            secrets=secrets,
            module_paths=import_analysis.index_modules(bundle),
            hidden_modules=hidden_code.distribution_by_module,
            hidden_imports=sorted(imports.third_party & hidden_code.distribution_by_module.keys()),
        )

    def _install_packages(
        self,
        manifest: Manifest,
        bundle: Bundle,
        entry: str,
        requirements: Requirements,
        should_stop: Callable[[], bool],
    ) -> Path | None:
        """Install `requirements` if `entry` may use them, and return their directory, or None if none is needed.

        A script that imports no third-party package runs even if the installation fails.
        """
        if not requirements:
            return None
        source = bundle.files[entry]
        are_required = manifest.kind != "script" or bool(import_analysis.trace_imports(bundle, entry).third_party)
        is_shell_script = capability_scan.detect_language(entry, source) == "shell"
        if not (are_required or is_shell_script or self._worker.config.get_grant(manifest.name).dependencies):
            return None
        try:
            return self._installer.ensure_installed(requirements, should_stop)
        except SkillqError as error:
            # The plan is cached, so during an outage it is built only if the script cannot use the packages.
            if are_required or (error.retryable and _MAY_RUN_PYTHON_PATTERN.search(source)):
                raise
            return None
