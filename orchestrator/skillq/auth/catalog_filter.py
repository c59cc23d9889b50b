"""The catalog as one principal may see it. A skill that it may not run appears nowhere, not even in an error."""

from skillq.auth.principal import Principal
from skillq.catalog import catalog_queries
from skillq.catalog.manifest import Manifest
from skillq.errors import SkillqError, format_suggestion
from skillq.storage.operations import Operation
from skillq.text import sanitize_text

_MAX_QUOTED_REFERENCE_LENGTH = 200


class CatalogCache:
    """Caches the latest manifest of every skill, and reads one again only after it has changed."""

    def __init__(self) -> None:
        # The catalog revision and its manifests share one attribute, so that threads always see a matching pair.
        self._snapshot: tuple[bytes | None, list[Manifest]] = None, []
        self._manifests_by_hash: dict[str, Manifest] = {}

    def list_all_skills(self) -> Operation[list[Manifest]]:
        """Return every skill's latest manifest, sorted by name. The caller must not modify the list."""
        revision = yield from catalog_queries.get_catalog_revision()
        if revision != self._snapshot[0]:
            digests_by_hash = yield from catalog_queries.list_manifest_hashes()
            cached = self._manifests_by_hash
            missing_hashes = list(digests_by_hash.keys() - cached.keys())
            loaded = cached | (yield from catalog_queries.get_manifests_by_hash(missing_hashes, digests_by_hash))
            current = {key: loaded[key] for key in digests_by_hash if key in loaded}
            self._manifests_by_hash = current
            self._snapshot = revision, sorted(current.values(), key=lambda manifest: manifest.name)
        return self._snapshot[1]

    def list_visible_skills(self, caller: Principal) -> Operation[list[Manifest]]:
        """Return the latest manifests that `caller` allows, sorted by name."""
        skills = yield from self.list_all_skills()
        return list(filter(caller.allows_skill, skills) if caller.is_restricted else skills)

    def find_visible_skill(self, caller: Principal, reference: str) -> Operation[Manifest]:
        """Return the manifest that `reference` names for `caller`. Raise SKILL_NOT_FOUND or FORBIDDEN otherwise."""
        try:
            manifest = yield from catalog_queries.find_manifest(reference, caller.project)
            if caller.allows_skill(manifest):
                return manifest
        except SkillqError as error:
            if error.code != "SKILL_NOT_FOUND" or not caller.is_restricted:
                raise
        raise (yield from self.build_not_found_error(caller, reference))

    def build_not_found_error(self, caller: Principal, reference: object) -> Operation[SkillqError]:
        """Return the error for a `reference` that `caller` cannot use. It does not reveal whether the skill exists."""
        name, _, pin = sanitize_text(str(reference)[:_MAX_QUOTED_REFERENCE_LENGTH]).partition("@")
        visible_names = [skill.name for skill in (yield from self.list_visible_skills(caller))]
        if name in visible_names:
            return SkillqError("SKILL_NOT_FOUND", f'{name} has no version "{pin}" that this token may use.')
        suggestion = format_suggestion(name, visible_names)
        if caller.allows_name(name) and not caller.domains:
            return SkillqError("SKILL_NOT_FOUND", f'No skill is named "{name}".{suggestion}')
        return SkillqError("FORBIDDEN", f'This token may not use "{name}".{suggestion}')
