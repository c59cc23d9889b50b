"""The metadata of one version of a skill. A manifest's JSON is stored and hashed, so its field order is fixed."""

import re
from typing import Annotated, Any, Literal

import msgspec

from skillq.catalog.workflow_definition import WorkflowDefinition
from skillq.errors import SkillqError
from skillq.limits import Count, LimitOverrides, Seconds

SkillKind = Literal["typed", "script", "instructions", "function", "workflow"]

MAX_NAME_LENGTH = 128
NAME_PATTERN = rf"[A-Za-z0-9][A-Za-z0-9._-]{{0,{MAX_NAME_LENGTH - 1}}}"

# The values of `Manifest.source` that are not a path or a repository.
STARTERS_SOURCE = "starters"
"""The skills that come with skillq. Any other source may take over their names."""
LOCAL_SOURCE = "local mode"
FUNCTIONS_SOURCE = "functions"
ADHOC_SOURCE = "ad hoc"
PROJECT_SOURCE_PREFIX = "project "
"""The prefix of the source of every skill that a project's token publishes."""

ADHOC_NAME_PREFIX = "adhoc:"
"""The prefix of the name of an ad-hoc workflow. No published name has a colon."""

_SECONDS_BY_UNIT = {"s": 1, "m": 60, "h": 3600, "d": 86400}
_MAX_STARTS_PER_PERIOD = 100_000

Name = Annotated[str, msgspec.Meta(pattern=rf"\A{NAME_PATTERN}\Z")]
Version = Annotated[str, msgspec.Meta(pattern=r"\A[A-Za-z0-9][A-Za-z0-9.+_-]{0,63}\Z")]


class Example(msgspec.Struct, omit_defaults=True):
    query: str = ""
    input: dict[str, Any] | None = None


class SkillDeclaration(msgspec.Struct, kw_only=True):
    """What an author may write in SKILL.md, or pass to `@skill`."""

    name: Name
    description: str = ""
    version: Version | None = None
    domain: Name = "default"
    tags: list[str] = []
    aliases: list[str] = []
    icon: str = ""
    examples: list[str | Example] = []
    not_for: list[str] = []
    limits: LimitOverrides = msgspec.field(default_factory=LimitOverrides)
    retries: Annotated[int, msgspec.Meta(ge=0, le=1000)] = 0
    retry_delay_s: Seconds = 1.0
    at_most_once: bool = False
    concurrency: Count | None = None
    rate: str | None = None
    dependencies: list[str] = []
    network: list[str] = []
    secrets: list[str] = []
    confirm: bool = False
    calls: list[str] = []


class Manifest(SkillDeclaration, kw_only=True):
    name: str
    version: str
    derived: bool = False
    """Whether the version was derived from the digest, because the author declared none."""
    kind: SkillKind
    digest: str
    """Identifies this version: a hash of its name and files, or for a function of its interface."""
    source: str = ""
    """Where it was published from. Another source cannot take over the name by accident."""
    input: dict[str, Any] = {}
    output: dict[str, Any] = {}
    errors: dict[str, str] = {}
    """The description of each error code that it declares."""
    scripts: list[str] = []
    script_dependencies: dict[str, list[str]] = {}
    """What each script needs in addition to `dependencies`."""
    appears_to: list[str] = []
    """The capabilities that a scan of its code suggests: `network`, `subprocesses` and `dynamic code`."""
    flow: WorkflowDefinition | None = None
    """A workflow's steps. The skills that they name are its `calls`."""
    hints: list[str] = []
    """The kinds of input with which it has succeeded more or less often. They are not part of the version."""

    @classmethod
    def from_declaration(cls, declaration: SkillDeclaration, digest: str, **other_fields: Any) -> "Manifest":
        """Combine `declaration` with `other_fields`. Without a declared version, the version is `0+DIGEST`."""
        if declaration.at_most_once and declaration.retries:
            raise SkillqError("INVALID_INPUT", "A skill cannot have both at_most_once and retries. Remove one.")
        fields = msgspec.structs.asdict(declaration) | other_fields
        fields["version"] = declaration.version or f"0+{digest[:12]}"
        fields["derived"] = declaration.version is None
        return cls(digest=digest, **fields)

    @property
    def has_write_only_fields(self) -> bool:
        """Whether the input or output schema marks a field as `writeOnly`."""
        return b'"writeOnly":true' in msgspec.json.encode([self.input, self.output])

    def build_policy(self) -> dict[str, Any]:
        """Return the fields that Lua scripts read. Unset ones are omitted, because JSON null is truthy in Lua."""
        rate, rate_s = parse_rate(self.rate) if self.rate else (None, None)
        policy: dict[str, Any] = {
            "name": self.name,
            "version": self.version,
            "derived": self.derived,
            "kind": self.kind,
            "domain": self.domain,
            "source": self.source,
            "retries": self.retries,
            "retry_delay_s": self.retry_delay_s,
            "at_most_once": self.at_most_once,
            "concurrency": self.concurrency,
            "confirm": self.confirm,
            "rate": rate,
            "rate_s": rate_s,
            "aliases": sorted({fold_name(name) for name in (self.name, *self.aliases)}),
        }
        if self.flow:
            policy["timeout_s"] = self.limits.timeout_s
        else:
            policy["calls"] = bool(self.calls)
        policy["yields"] = self.source == STARTERS_SOURCE  # Another source may take over the name.
        if self.has_write_only_fields:
            policy["hides"] = True
        return {name: value for name, value in policy.items() if value is not None}


def fold_name(name: str) -> str:
    """Return the form in which names and aliases are compared: case and the kind of word separator are ignored."""
    return re.sub(r"[\s._-]+", ".", name.strip().casefold())


def qualify_name(name: str, namespace: str | None) -> str:
    """Return NAMESPACE.NAME, truncated to MAX_NAME_LENGTH, or `name` if there is no `namespace`."""
    return f"{namespace}.{name}"[:MAX_NAME_LENGTH] if namespace else name


def parse_rate(text: str) -> tuple[int, float]:
    """Return the number of starts and the period in seconds of a rate such as `100/15min`. Raises ValueError."""
    units = r"s|secs?|seconds?|m|mins?|minutes?|h|hours?|d|days?"
    match = re.fullmatch(rf"([1-9]\d*) *(?:/|per) *([1-9]\d{{0,2}})? *({units})", text.strip().lower())
    if not match or int(match[1]) > _MAX_STARTS_PER_PERIOD:
        raise ValueError(
            f"expected a rate such as 10/s, 100/min or 500/6h, of at most {_MAX_STARTS_PER_PERIOD:,} starts, "
            f"got {text!r:.60}"
        )
    start_count, unit_count, unit = match.groups()
    return int(start_count), int(unit_count or 1) * _SECONDS_BY_UNIT[unit[0]]
