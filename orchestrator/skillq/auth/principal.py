"""The identity behind a request: the operator, who has the Redis URL, or the holder of one project's token."""

import getpass
from datetime import datetime
from fnmatch import fnmatchcase
from typing import Literal, Protocol

from skillq.catalog.manifest import ADHOC_NAME_PREFIX
from skillq.errors import SkillqError
from skillq.results import OPERATOR_PROJECT, Record

Permission = Literal["approve", "publish", "admin", "monitor"]


class NamedSkill(Protocol):
    """The attributes of a skill on which a token's restrictions depend."""

    name: str
    domain: str


class Principal(Record, omit_defaults=True):
    """A caller with its restrictions, permissions and limits.

    The JSON of this struct is a token's stored record. Defaults are omitted because Lua treats null as a value.
    """

    project: str
    id: str = ""
    """The token's id. Empty for the operator."""
    name: str = ""
    allow: list[str] = []
    """Glob patterns of the skill names that the token may use. Empty allows all."""
    domains: list[str] = []
    """The domains that the token may use. Empty allows all. A skill must satisfy both this and `allow`."""
    rights: list[Permission] = []
    rate: str | None = None
    """The submission rate limit as the operator wrote it: `rate_jobs` jobs in `rate_s` seconds."""
    rate_jobs: int | None = None
    rate_s: float | None = None
    max_open: int | None = None
    """The maximum number of unfinished jobs."""
    created_at: datetime | None = None
    expires_at: datetime | None = None
    revoked_at: datetime | None = None
    sha256: str = ""
    """The hash of the token."""

    @property
    def is_restricted(self) -> bool:
        """Whether `allow` or `domains` limits the skills that this principal may use."""
        return bool(self.allow or self.domains)

    @property
    def key_prefix(self) -> str:
        """The prefix of the keys and schedule names that this principal chooses, which keeps projects apart."""
        return f"{self.project}/" if self.id else ""

    @property
    def display_name(self) -> str:
        """PROJECT/TOKEN, or the operator's user name, for records that people read."""
        if self.id:
            return f"{self.project}/{self.name or self.id}"
        try:
            return getpass.getuser()
        except (KeyError, OSError):  # In a container, the user often has no name.
            return self.project

    def has_permission(self, permission: Permission) -> bool:
        """Return whether this principal has `permission`. "admin" includes all others."""
        return permission in self.rights or "admin" in self.rights

    def require_permission(self, permission: Permission) -> None:
        """Raise FORBIDDEN unless this principal has `permission`."""
        if not self.has_permission(permission):
            raise SkillqError("FORBIDDEN", f"This operation requires a token that was created with --{permission}.")

    def allows_name(self, name: str) -> bool:
        """Return whether `allow` admits the skill name `name`, whatever its domain."""
        return not self.allow or any(fnmatchcase(name, pattern) for pattern in self.allow)

    def allows_skill(self, skill: NamedSkill) -> bool:
        """Return whether this principal may use `skill`. An ad-hoc workflow is allowed; its steps are checked."""
        is_domain_allowed = not self.domains or skill.domain in self.domains
        return skill.name.startswith(ADHOC_NAME_PREFIX) or (is_domain_allowed and self.allows_name(skill.name))


OPERATOR = Principal(project=OPERATOR_PROJECT, rights=["admin"])
