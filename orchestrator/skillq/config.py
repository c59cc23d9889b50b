"""Parse skillq.toml: which skills the operator publishes, what is granted to them, and the cluster's settings."""

import re
import tomllib
from collections.abc import Collection, Iterable, Iterator
from fnmatch import fnmatchcase
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

import msgspec

from skillq import host_allowlist
from skillq.catalog.path_encoding import encode_path
from skillq.errors import SkillqError
from skillq.limits import MAX_FILES_MB, LimitOverrides, Seconds
from skillq.loaders.requirements import check_requirement
from skillq.loaders.spelling import matches_loosely
from skillq_sandbox import models

if TYPE_CHECKING:
    from skillq.loaders.skill_collection import SkillCollection
    from skillq_sandbox.scratch import ScratchDirectory

FILE_NAME = "skillq.toml"
_DEFAULT_CEILING = {
    "timeout_s": 3600,
    "cpu_s": 3600,
    "memory_mb": 4096,
    "disk_mb": 10240,
    "processes": 256,
    "output_mb": 32,
}

_T = TypeVar("_T")


class _Section(msgspec.Struct, forbid_unknown_fields=True):
    pass


class Grant(_Section):
    """What the operator grants to the skills whose names match a pattern."""

    network: list[str] = []
    """The hosts that the skill may connect to."""
    secrets: list[str] = []
    """The names of the secrets that the skill receives."""
    dependencies: list[str] = []
    """Packages to install in addition to those that the skill declares."""
    limits: LimitOverrides = msgspec.field(default_factory=LimitOverrides)
    """These replace the skill's own limits, and may exceed the ceiling."""
    confirm: bool | None = None
    """Whether each job needs approval. None means that the table does not state it."""

    def __post_init__(self) -> None:
        for host in self.network:
            host_allowlist.HostRule.from_pattern(host)
        for requirement in self.dependencies:
            check_requirement(requirement)


class RetentionConfig(_Section):
    """How long a finished job is kept, with its input, files and idempotency key."""

    success_s: Annotated[int, msgspec.Meta(gt=0)] = 86400
    failure_s: Annotated[int, msgspec.Meta(gt=0)] = 7 * 86400
    unserved_s: Annotated[int, msgspec.Meta(gt=0)] = 86400
    """How long a job waits for a function version that no worker has."""


class WorkerConfig(_Section):
    lease_s: Annotated[float, msgspec.Meta(ge=1, le=3600)] = 8
    """How long a worker may go without a heartbeat before its jobs are given to another."""
    drain_s: Annotated[float, msgspec.Meta(ge=0)] = 25
    """How long running jobs may continue after SIGTERM. 0 requeues them at once."""
    warm_mb: Annotated[int, msgspec.Meta(ge=0)] = 1024
    """How much memory the fork servers and their idle sandboxes may use in total. 0 keeps none."""
    scratch: str = "/var/tmp"
    """A directory on a real disk, for the files of functions and of skills with a large `disk_mb`."""
    async_jobs: Annotated[int, msgspec.Meta(ge=0, le=10_000)] = 500
    """How many jobs of async functions run at once, in addition to the slots. With 0, each takes a slot."""


class FilesConfig(_Section):
    url: str = ""
    """Where large files go: a directory that every host mounts, or s3://BUCKET/PREFIX. Also SKILLQ_FILES_URL."""
    above_mb: Annotated[float, msgspec.Meta(ge=1, le=MAX_FILES_MB)] = 16
    """Smaller files are stored in Redis."""


class CanaryConfig(_Section):
    stages: tuple[Annotated[float, msgspec.Meta(gt=0, lt=100)], ...] = (25, 50)
    """The percentages that a canary is raised to, in turn, before it gets every call."""
    min_calls: Annotated[int, msgspec.Meta(ge=1)] = 100
    """The minimum number of calls to the new version in each stage."""
    min_s: Annotated[float, msgspec.Meta(ge=0)] = 60
    """The minimum duration of each stage. A rollback never waits."""
    success_drop: Annotated[float, msgspec.Meta(ge=0, lt=1)] = 0.02
    """How much lower the canary's success rate may be than that of the stable version."""
    slowdown: Annotated[float, msgspec.Meta(ge=1)] = 1.5
    """The maximum ratio of the canary's p95 duration to that of the stable version."""
    new_codes: bool = True
    """Whether an error code that is neither declared nor seen in the stable version counts against the canary."""


class DependenciesConfig(_Section):
    cache: str = "~/.cache/skillq"
    """The directory for installed packages."""
    allow_source: list[str] = []
    """Packages that may be built from source, which runs their code on the worker, outside any sandbox."""


class LocalConfig(_Section):
    idle_s: Seconds = 600
    """The local stack stops after this long with no client, schedule or unfinished job."""


class Config(_Section, dict=True):
    skills: list[str] | None = None
    """The directories of skills and workflows. None means the directory `skills`, if it exists."""
    modules: list[str] = []
    """The Python modules that define `@skill` functions."""
    recording: bool = True
    """Whether traces, history and profiles are kept."""
    files: FilesConfig = msgspec.field(default_factory=FilesConfig)
    canary: CanaryConfig = msgspec.field(default_factory=CanaryConfig)
    grants: dict[str, Grant] = {}
    """By skill name or glob pattern."""
    config: dict[str, dict[str, Any]] = {}
    """Settings that are passed to skills, by skill name or glob pattern."""
    ceiling: LimitOverrides = msgspec.field(default_factory=LimitOverrides)
    """The highest limits that a skill may request for itself."""
    retention: RetentionConfig = msgspec.field(default_factory=RetentionConfig)
    worker: WorkerConfig = msgspec.field(default_factory=WorkerConfig)
    dependencies: DependenciesConfig = msgspec.field(default_factory=DependenciesConfig)
    local: LocalConfig = msgspec.field(default_factory=LocalConfig)

    @classmethod
    def load(cls, directory: Path) -> "Config":
        """Read the skillq.toml in `directory`, or return the defaults if there is none. Raises INVALID_INPUT."""
        path = directory / FILE_NAME
        try:
            table = tomllib.loads(path.read_text("utf-8-sig"))
            for key in ("skills", "modules"):
                if isinstance(table.get(key), str):
                    table[key] = [table[key]]
            config = msgspec.convert(table, cls, strict=False)
        except FileNotFoundError:
            return cls()
        except (OSError, ValueError) as error:
            message = str(error).replace("`$.", "`").replace("Object contains unknown field", "Unknown setting")
            if re.search(r"Unknown setting .* at `grants\[", message):
                message += '. If the name of a skill has a dot, quote it: [grants."message.send"]'
            raise SkillqError("INVALID_INPUT", f"{path}: {message}") from error
        vars(config)["source_table"] = table  # Not a field, so that the file cannot set it.
        return config

    def __post_init__(self) -> None:
        for pattern in self.grants:
            if not re.fullmatch(r"[A-Za-z0-9._*?!^\[\] -]+", pattern):
                advice = "Give each skill name or pattern its own table, without a version"
                raise ValueError(f'[grants."{pattern}"] cannot match the name of a skill. {advice}')
        for pattern, table in self.config.items():
            grant = self.grants.get(pattern, Grant())
            if table.get("confirm") is True and grant.confirm is None:
                raise ValueError(
                    f'`confirm = true` under [config."{pattern}"] requires no approval. Move it under '
                    f'[grants."{pattern}"], or write `confirm = false` there if it is the skill\'s own setting'
                )
            limits = table.get("limits")
            has_only_limit_names = isinstance(limits, dict) and limits.keys() <= _DEFAULT_CEILING.keys()
            if limits and has_only_limit_names and not grant.limits.get_overrides():
                raise ValueError(
                    f'`limits` under [config."{pattern}"] limits nothing. Move it under [grants."{pattern}"], '
                    "or set `limits` there too if it is the skill's own setting"
                )

    def get_stated_policy(self) -> dict[str, Any]:
        """Return the cluster policy settings that the file states explicitly, without defaults.

        The keys are `recording`, the names under [retention], `canary.NAME` and `confirm:PATTERN`.
        """
        table = vars(self).get("source_table", {})
        policy = {name: getattr(self.retention, name) for name in table.get("retention", ())}
        if "recording" in table:
            policy["recording"] = self.recording
        policy |= {f"canary.{name}": getattr(self.canary, name) for name in table.get("canary", ())}
        for pattern, grant in self.grants.items():
            if grant.confirm is not None:
                policy[f"confirm:{pattern}"] = grant.confirm
        return policy

    def get_skill_directories(self, project_directory: Path) -> list[Path]:
        """Return the paths of `skills`, relative to `project_directory`."""
        if self.skills is None:
            default_directory = project_directory / "skills"
            return [default_directory] if default_directory.is_dir() else []
        return [project_directory / Path(encode_path(name)).expanduser() for name in self.skills]

    def load_skills(self, project_directory: Path) -> "SkillCollection":
        """Load the skills of `skills` and of `modules`. This imports the modules."""
        from skillq.loaders.skill_collection import load_collection  # The loaders are slow to import.

        collection = load_collection(self.get_skill_directories(project_directory))
        if self.modules:
            from skillq.loaders.function_modules import load_functions

            load_functions(self.modules, project_directory.resolve(), collection)
        self.check_grant_patterns([collection])
        return collection

    def check_grant_patterns(
        self, collections: Collection["SkillCollection"], published_names: Iterable[str] = ()
    ) -> None:
        """Move to `errors` each skill of `collections` that a misspelt grant leaves without `confirm` or `limits`.

        `published_names` are the other skills that a pattern may be meant for.
        """
        from skillq.loaders.grant_patterns import check_grant_patterns  # The loaders are slow to import.

        check_grant_patterns(self.grants, collections, published_names)

    def create_scratch_directory(self) -> "ScratchDirectory":
        """Create a directory under `worker.scratch`. Raises SANDBOX_UNAVAILABLE."""
        from skillq_sandbox.scratch import ScratchDirectory  # It needs Linux.

        try:
            return ScratchDirectory(Path(self.worker.scratch).expanduser())
        except OSError as error:
            message = f"{self.worker.scratch} cannot be written: {error.strerror}."
            advice = f"Set `scratch` under [worker] in {FILE_NAME}."
            raise SkillqError("SANDBOX_UNAVAILABLE", f"{message} {advice}") from None

    def get_grant(self, skill: str) -> Grant:
        """Merge the grants that match the name `skill`. Lists are joined, and the most specific limit wins."""
        merged = Grant()
        for grant in _iterate_matching_tables(self.grants, skill):
            merged.network += grant.network
            merged.secrets += grant.secrets
            merged.dependencies += grant.dependencies
            limits = merged.limits.get_overrides() | grant.limits.get_overrides()
            merged.limits = msgspec.convert(limits, LimitOverrides)
        merged.confirm = any(
            grant.confirm and matches_confirm_pattern(skill, pattern) for pattern, grant in self.grants.items()
        )
        return merged

    def get_skill_config(self, skill: str) -> dict[str, Any]:
        """Merge the [config] tables that match the name `skill`. The most specific value of each key wins."""
        return {key: value for table in _iterate_matching_tables(self.config, skill) for key, value in table.items()}

    def get_limits(self, skill: str, requested: LimitOverrides) -> models.ResourceLimits:
        """Return the limits of `skill`: those granted, or else the `requested` or default ones up to the ceiling."""
        ceiling = _DEFAULT_CEILING | self.ceiling.get_overrides()
        uncapped = vars(models.ResourceLimits()) | requested.get_overrides()
        granted = self.get_grant(skill).limits.get_overrides()
        limits: dict[str, Any] = {name: min(value, ceiling[name]) for name, value in uncapped.items()} | granted
        if requested.cpu_s is None and "cpu_s" not in granted:  # `cpu_s` defaults to the timeout.
            limits["cpu_s"] = min(limits["timeout_s"], self.ceiling.cpu_s or limits["timeout_s"])
        return models.ResourceLimits(**limits)


def matches_confirm_pattern(skill: str, pattern: str) -> bool:
    """Return whether `confirm = true` under [grants.PATTERN] applies to `skill`.

    Case and word separators are ignored, so that a misspelt pattern cannot remove an approval.
    Permissions (`network`, `secrets`, `dependencies`, `limits`) need an exact match.
    """
    return matches_loosely(skill, pattern)


def _iterate_matching_tables(tables: dict[str, _T], skill: str) -> Iterator[_T]:
    """Yield the tables whose pattern matches `skill`: shorter patterns first, and the exact name last."""
    for pattern in sorted(tables, key=lambda pattern: (pattern == skill, len(pattern))):
        if fnmatchcase(skill, pattern):
            yield tables[pattern]
