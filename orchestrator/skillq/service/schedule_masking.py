"""Prepare a schedule for display: mask its secret values, and remove the type markers of its stored input."""

from typing import Any

import msgspec

from skillq.auth.principal import Principal
from skillq.catalog import catalog_queries
from skillq.errors import SkillqError
from skillq.gateway.masking import MASK, ValueMasker
from skillq.gateway.router import VersionRouter
from skillq.results import Schedule
from skillq.runtime import input_encoding
from skillq.storage.operations import Operation

_WRAPPER_MARKERS = (input_encoding.BYTES, input_encoding.SET, input_encoding.NUMBER)
_MARKER_KEY_PREFIX = "$skillq:"


def mask_schedule(router: VersionRouter, schedule: Schedule) -> Operation[Schedule]:
    """Return a copy of `schedule` in whose input and context the values of `writeOnly` fields are masked.

    Every value is masked when the secret ones cannot be identified: if the skill was removed, or if it is a workflow
    that can reach a `writeOnly` field. Which values a workflow passes to such a field is known only when it runs.
    """
    schedule = msgspec.structs.replace(schedule, input=_remove_markers(schedule.input))
    try:
        manifest = yield from catalog_queries.find_manifest(schedule.skill, schedule.project)
        validator = yield from router.get_validator(manifest.digest)
        has_secret_steps = manifest.flow is not None and (yield from _reaches_write_only_field(router, schedule))
    except SkillqError as error:
        if error.code != "SKILL_NOT_FOUND":
            raise
        return msgspec.structs.replace(schedule, input=MASK, context=_mask_all_values(schedule.context))
    if has_secret_steps:
        masked_input = _mask_all_values(schedule.input)
        return msgspec.structs.replace(schedule, input=masked_input, context=_mask_all_values(schedule.context))
    if not validator.has_secrets:
        return schedule
    masker = ValueMasker()
    masked_input = masker.mask_value(masker.mask_write_only_fields(schedule.input, validator.input_node))
    return msgspec.structs.replace(schedule, input=masked_input, context=masker.mask_value(schedule.context))


def _reaches_write_only_field(router: VersionRouter, schedule: Schedule) -> Operation[bool]:
    """Return whether a skill that the schedule's workflow can run, at any depth, has a `writeOnly` field."""
    route = yield from router.resolve_route(schedule.skill, Principal(project=schedule.project))
    routes = [route, *(canary_route for _, canary_route in route.canaries)]
    return any(manifest.has_write_only_fields for candidate in routes for manifest in candidate.pins.values())


def _remove_markers(value: Any) -> Any:
    """Return the JSON `value` without the keys and the wrapper objects that record its Python types."""
    if isinstance(value, list):
        return list(map(_remove_markers, value))
    if not isinstance(value, dict):
        return value
    for marker in _WRAPPER_MARKERS:
        if marker in value:
            return _remove_markers(value[marker])
    return {key: _remove_markers(item) for key, item in value.items() if not key.startswith(_MARKER_KEY_PREFIX)}


def _mask_all_values(value: object) -> object:
    """Mask each top-level value of an object, or the whole of any other value."""
    if isinstance(value, dict):
        return dict.fromkeys(value, MASK)
    return None if value is None else MASK
