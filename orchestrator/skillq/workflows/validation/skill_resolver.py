"""Resolve the skill references of workflows against the catalog as it would be after some pending changes."""

from collections.abc import Iterable

from skillq.auth.catalog_filter import CatalogCache
from skillq.auth.principal import OPERATOR, Principal
from skillq.catalog import catalog_queries
from skillq.catalog.manifest import Manifest, fold_name
from skillq.errors import SkillqError, format_suggestion
from skillq.gateway.skill_validator import SkillValidator
from skillq.storage.operations import Operation
from skillq.workflows.input_inheritance import InputInheritance


class SkillResolver:
    def __init__(
        self, pending: Iterable[Manifest] = (), removed_names: Iterable[str] = (), caller: Principal = OPERATOR
    ) -> None:
        """`pending` skills take precedence over published ones. Only those that `caller` may see are found."""
        self.manifests: dict[str, Manifest] = {}
        """The skills that have been resolved, by reference."""
        self._pending = {manifest.name: manifest for manifest in pending}
        self._removed_names = set(removed_names)
        self._caller = caller
        self._catalog = CatalogCache()
        self._missing_reasons: dict[str, str] = {}
        self._inheritances: dict[str, InputInheritance] = {}

    def resolve_references(self, workflows: Iterable[Manifest], use_catalog: bool = True) -> Operation[None]:
        """Resolve every skill that `workflows` can run, transitively. Without `use_catalog`, no request is made."""
        queue = list(workflows)
        for manifest in queue:  # The loop appends to the list.
            for reference in manifest.calls:
                if reference in self.manifests or reference in self._missing_reasons:
                    continue
                if skill := (yield from self._resolve_reference(reference, use_catalog)):
                    self.manifests[reference] = skill
                    queue.append(skill)

    def with_skill_from(self, other: "SkillResolver", name: str) -> "SkillResolver":
        """Return a copy of this resolver's results in which the skill `name` is as `other` resolved it."""
        combined = SkillResolver()
        unchanged = {reference: manifest for reference, manifest in self.manifests.items() if manifest.name != name}
        combined.manifests = other.manifests | unchanged
        combined._missing_reasons = other._missing_reasons | self._missing_reasons
        return combined

    def get_inheritance(self, reference: str) -> InputInheritance | None:
        """Return the inheritance rules of the skill `reference`, or None if it was not found."""
        if reference in self.manifests and reference not in self._inheritances:
            self._inheritances[reference] = InputInheritance(SkillValidator(self.manifests[reference]), self.manifests)
        return self._inheritances.get(reference)

    def get_missing_reason(self, reference: str) -> str:
        """Return the error message for a `reference` that was not found."""
        return self._missing_reasons[reference]

    def _resolve_reference(self, reference: str, use_catalog: bool) -> Operation[Manifest | None]:
        """Try the exact name (pending, then published), and then aliases in the same order. Record any failure."""
        name, _, pin = reference.partition("@")
        pending = self._pending.get(name)
        if pending and catalog_queries.matches_pin(pending.version, pin):
            return pending

        reason = f'No skill is named "{name}".'
        published = None
        if use_catalog:
            try:
                published = yield from self._catalog.find_visible_skill(self._caller, reference)
            except SkillqError as error:
                if error.code not in ("SKILL_NOT_FOUND", "FORBIDDEN"):
                    raise
                reason = error.message
        if published and published.name in self._removed_names:
            published = None
        if published and published.name == name:
            return published

        alias_matches = [
            manifest
            for manifest in self._pending.values()
            if fold_name(name) in map(fold_name, [manifest.name, *manifest.aliases])
        ]
        if len(alias_matches) == 1 and catalog_queries.matches_pin(alias_matches[0].version, pin):
            return alias_matches[0]
        if published:
            return published

        if pending and not use_catalog:
            reason = f'{name} has the version {pending.version} here, not "{pin}".'
        elif not pending and (hint := format_suggestion(name, self._pending)):
            reason = f'No skill is named "{name}".{hint}'
        self._missing_reasons[reference] = reason
        return None
