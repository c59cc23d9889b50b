"""The state and the authorization checks that all parts of the service share."""

import functools
from typing import TYPE_CHECKING

from skillq.auth.principal import Principal
from skillq.catalog.manifest import Manifest
from skillq.errors import SkillqError
from skillq.gateway.gateway import Gateway
from skillq.releases import publishing
from skillq.service import arguments, restrictions
from skillq.settings import Settings
from skillq.storage.operations import Operation, T

if TYPE_CHECKING:
    from skillq.search.index_cache import IndexCache


class ServiceCache:
    """The caches that outlive a request. A server shares one instance among all of its callers."""

    def __init__(self) -> None:
        self.gateway = Gateway()
        self.search_model = Settings.load().search_model

    @functools.cached_property
    def index_cache(self) -> "IndexCache":
        from skillq.search.index_cache import IndexCache  # It imports numpy, which is slow.

        return IndexCache(self.search_model)


class ServiceBase:
    """Binds a group of operations to the `caller` on whose behalf they run."""

    def __init__(self, cache: ServiceCache, caller: Principal) -> None:
        self.caller = caller
        self._cache = cache
        self._gateway = cache.gateway

    def _list_visible_skills(self) -> Operation[list[Manifest]]:
        return self._gateway.catalog_cache.list_visible_skills(self.caller)

    def _find_visible_skill(self, reference: str) -> Operation[Manifest]:
        return self._gateway.catalog_cache.find_visible_skill(self.caller, reference)

    def _authorize_release(self, reference: str) -> Operation[str]:
        """Return the skill's name if the caller may promote it and roll it back. An admin may do so for any skill."""
        return self._authorize_change(reference, allows_any_publisher=self.caller.has_permission("admin"))

    def _authorize_change(self, reference: str, allows_any_publisher: bool = False) -> Operation[str]:
        """Return the skill's name. Raise FORBIDDEN unless the caller may publish, and its project published it."""
        self.caller.require_permission("publish")
        name = arguments.check_skill_reference(reference).partition("@")[0]
        skill = yield from self._find_visible_skill(f"{name}@latest")
        if self.caller.id and not allows_any_publisher and not publishing.is_published_by(self.caller, skill):
            raise SkillqError("FORBIDDEN", f"This project did not publish {skill.name}.")
        return skill.name

    def _run_if_visible(self, job_id: str, operation: Operation[T]) -> Operation[T]:
        """Run `operation` if the caller may see `job_id`, and raise JOB_NOT_FOUND otherwise."""
        yield from restrictions.check_job_visible(self.caller, job_id)
        return (yield from operation)
