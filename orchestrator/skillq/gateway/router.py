"""Resolves a skill reference to versions: the one that the call or its project pins, the latest, or a canary."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from skillq.auth.catalog_filter import CatalogCache
from skillq.auth.principal import OPERATOR, Principal
from skillq.catalog import catalog_queries
from skillq.catalog.manifest import Manifest
from skillq.catalog.overrides import Tuning
from skillq.errors import SkillqError
from skillq.gateway.skill_route import FALLBACK_PIN_PREFIX, SkillRoute
from skillq.gateway.skill_validator import SkillValidator
from skillq.storage import health
from skillq.storage.operations import Operation

_MAX_CACHE_ENTRIES = 2000


@dataclass
class VersionSelector:
    """Selects a version for each skill reference of one route, and records the canaries that it encounters."""

    project: str
    min_canary_percent: float = 100
    """Select each canary that gets at least this percentage of the calls."""
    canary_percents: set[float] = field(default_factory=set)
    """The percentages of all canaries that were encountered."""
    compared_digests: list[str] = field(default_factory=list)
    """The selected digest of each reference that has a canary."""
    fallback_digests: dict[str, str] = field(default_factory=dict)
    """The stable version's digest, for each reference whose canary was selected."""

    def select_version(self, reference: str) -> Operation[tuple[str, str, catalog_queries.SkillVersions]]:
        """Return the digest for `reference`, the reason for the trace, and all versions of its skill."""
        versions = yield from catalog_queries.get_versions(reference, self.project)
        if pin := reference.partition("@")[2]:
            return versions.resolve_pin(pin), f"the call pins {pin}", versions
        if versions.project_pin:
            return versions.resolve_pin(versions.project_pin), f"the project pins {versions.project_pin}", versions
        if not versions.percent:
            return versions.latest, "", versions
        self.canary_percents.add(versions.percent)
        if versions.percent < self.min_canary_percent:
            self.compared_digests.append(versions.latest)
            return versions.latest, f"not drawn for the {versions.percent:g}% canary", versions
        self.compared_digests.append(versions.canary)
        self.fallback_digests[reference] = versions.latest
        return versions.canary, f"drawn for the {versions.percent:g}% canary", versions


class VersionRouter:
    """Caches routes and validators. It is thread-safe. submit_jobs.lua detects a cached route that is stale."""

    def __init__(self) -> None:
        self._routes: dict[tuple[str, str], SkillRoute] = {}
        """By project and skill reference."""
        self._validators: dict[str, SkillValidator] = {}
        self._is_redis_checked = False
        self.catalog_cache = CatalogCache()

    def get_validator(self, digest: str) -> Operation[SkillValidator]:
        validator = self._validators.get(digest)
        if validator is None:
            manifest = yield from catalog_queries.get_manifest(digest)
            # Another task may have cached it during that read.
            validator = self._validators.get(digest) or SkillValidator(manifest)
            _store_in_cache(self._validators, digest, validator)
        return validator

    def clear_validators(self) -> None:
        self._validators.clear()

    def get_cached_route(self, reference: str, caller: Principal) -> SkillRoute | None:
        """Return the last result of `resolve_route` for `reference` and the project of `caller`. It may be stale."""
        return self._routes.get((caller.project, reference)) if isinstance(reference, str) else None

    def resolve_route(self, reference: str, caller: Principal = OPERATOR) -> Operation[SkillRoute]:
        """Read the stable route for `reference` from the catalog, with one more route for each canary percentage."""
        if not self._is_redis_checked:
            yield from health.check_redis()
            self._is_redis_checked = True
        try:
            selector = VersionSelector(caller.project)
            route = yield from self._build_route(reference, selector)
            for percent in sorted(selector.canary_percents):
                canary_route = yield from self._build_route(reference, VersionSelector(caller.project, percent))
                route.canaries.append((percent, canary_route))
        except SkillqError as error:
            if error.code == "SKILL_NOT_FOUND" and caller.is_restricted:
                # The original message could suggest the name of a skill that `caller` may not see.
                raise (yield from self.catalog_cache.build_not_found_error(caller, reference)) from None
            raise
        _store_in_cache(self._routes, (caller.project, reference), route)
        return route

    def pin_dependencies(
        self,
        route: SkillRoute,
        selector: VersionSelector,
        previous_pins: Mapping[str, str] = {},
        keep_previous: bool = False,
    ) -> Operation[SkillRoute]:
        """If `route` is a workflow's, fill `route.pins` with the versions that its run will use. Return `route`.

        `previous_pins` are the digests of the run that it resumes or, with `keep_previous`, of the run that calls it.
        """
        queue = [route.validator.manifest] if route.validator.manifest.flow else []
        for caller in queue:  # The loop appends to the queue.
            for reference in caller.calls:
                if reference in route.pins:
                    continue
                try:
                    if keep_previous and reference in previous_pins:
                        callee = yield from self._get_manifest(previous_pins[reference])
                    else:
                        callee = yield from self.select_manifest(reference, selector, previous_pins.get(reference))
                except SkillqError as error:
                    if error.code != "SKILL_NOT_FOUND":
                        raise
                    if caller.flow:
                        raise SkillqError(error.code, f"{caller.name} cannot run. {error.message}") from None
                    continue  # A skill may declare a call that it never makes.
                route.pins[reference] = callee
                queue.append(callee)
                if reference in selector.fallback_digests and not callee.flow:
                    fallback = yield from self._get_manifest(selector.fallback_digests[reference])
                    route.pins[FALLBACK_PIN_PREFIX + reference] = fallback
        return route

    def select_manifest(
        self, reference: str, selector: VersionSelector, resumed_digest: str | None
    ) -> Operation[Manifest]:
        """Return the version that `selector` selects for `reference`.

        A workflow that resumes a run of `resumed_digest` stays on that version if the selected one has other steps.
        """
        digest, _, _ = yield from selector.select_version(reference)
        selected = yield from self._get_manifest(digest)
        if resumed_digest and selected.flow:
            resumed = yield from self._get_manifest(resumed_digest)
            if resumed.flow and resumed.flow.get_structure() != selected.flow.get_structure():
                return resumed
        return selected

    def authorize_route(self, caller: Principal, reference: str, route: SkillRoute) -> Operation[None]:
        """Raise unless `caller` may run the skill of `route` and all its steps. Calls are checked when made."""
        forbidden_skills = route.list_forbidden_skills(caller)
        if not forbidden_skills:
            return
        manifest = route.validator.manifest
        if forbidden_skills[0] is manifest:
            raise (yield from self.catalog_cache.build_not_found_error(caller, reference))
        message = f"{manifest.name} runs {forbidden_skills[0].name}, which this token may not use."
        raise SkillqError("FORBIDDEN", message)

    def _get_manifest(self, digest: str) -> Operation[Manifest]:
        return (yield from self.get_validator(digest)).manifest

    def _build_route(self, reference: str, selector: VersionSelector) -> Operation[SkillRoute]:
        digest, reason, versions = yield from selector.select_version(reference)
        route = SkillRoute(
            validator=(yield from self.get_validator(digest)),
            revision=versions.revision,
            reason=reason,
            pin=reference.partition("@")[2] or versions.project_pin,
            compared_digests=selector.compared_digests,  # Pinning the dependencies appends to this list.
            defaults=Tuning.decode(versions.tuning).get_overrides(digest).defaults,
        )
        return (yield from self.pin_dependencies(route, selector))


def _store_in_cache(cache: dict[Any, Any], key: object, value: Any) -> None:
    if len(cache) >= _MAX_CACHE_ENTRIES:
        cache.clear()
    cache[key] = value
