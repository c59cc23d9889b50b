"""Find grants in skillq.toml whose pattern narrowly misses the skill that it was meant for."""

import re
from collections.abc import Collection, Iterable, Mapping
from fnmatch import fnmatchcase
from typing import Protocol

from skillq.catalog.diagnostics import Diagnostic
from skillq.catalog.manifest import Manifest
from skillq.limits import LimitOverrides
from skillq.loaders.skill_collection import SkillCollection
from skillq.loaders.spelling import find_similar_name, matches_loosely, normalize_name


class GrantSettings(Protocol):
    """One [grants.PATTERN] table."""

    network: list[str]
    secrets: list[str]
    dependencies: list[str]
    limits: LimitOverrides
    confirm: bool | None


def check_grant_patterns(
    grants: Mapping[str, GrantSettings], collections: Collection[SkillCollection], published_names: Iterable[str]
) -> None:
    """Move to `errors` each skill of `collections` that a misspelt pattern leaves without `confirm` or `limits`.

    A skill that only loses `network`, `secrets` or `dependencies` gets a warning. A pattern that matches some skill,
    loaded or in `published_names`, is assumed to be correct, and so is a skill that has a table of its own.
    """
    names = {*published_names, *(skill.manifest.name for collection in collections for skill in collection.skills)}
    unmatched = [pattern for pattern in grants if not any(fnmatchcase(name, pattern) for name in names)]
    for collection in collections:
        for skill in list(collection.skills):
            name = skill.manifest.name
            for pattern in unmatched:
                # The pattern differs only in case or separators. Its `confirm` still applies; its other keys do not.
                is_loose_match = matches_loosely(name, pattern)
                if not is_loose_match and (name in grants or not _is_near_miss(pattern, skill.manifest)):
                    continue
                grant = grants[pattern]
                message = f'[grants."{pattern}"] in skillq.toml matches no skill. If it means "{name}", correct it.'
                if not is_loose_match:
                    message += f' If not, add an empty [grants."{name}"].'
                if grant.limits.get_overrides() or (grant.confirm and not is_loose_match):
                    collection.errors.append(Diagnostic(skill.path, message))
                    collection.skills.remove(skill)
                    break
                if grant.network or grant.secrets or grant.dependencies:
                    skill.warnings.append(Diagnostic(skill.path, message))


def _is_near_miss(pattern: str, manifest: Manifest) -> bool:
    """Return whether `pattern` is a misspelt name or alias of `manifest`, or a prefix that lacks its wildcard."""
    literal = re.sub(r"[*?]", "", pattern)
    words = re.split(r"[._-]", manifest.name)
    prefixes = [".".join(words[:count]) for count in range(1, len(words))]
    candidates = [manifest.name, *manifest.aliases]
    if pattern.endswith("*"):  # Compare `paymnets.*` with `payments`.
        candidates += prefixes
    elif literal != pattern:
        candidates += [".".join(words[count:]) for count in range(1, len(words))]
    elif find_similar_name(literal, prefixes, max_edits=0):  # `pay` for `pay.*`.
        return True
    max_edits = 1 if len(normalize_name(literal)) < 8 else 2
    return find_similar_name(literal, candidates, max_edits) is not None
