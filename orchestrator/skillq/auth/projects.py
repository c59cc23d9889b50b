"""The settings that the operator gives each project, and the skill names that projects may not publish."""

import base64
import re
import secrets
from collections.abc import Iterable, Sequence

from skillq import host_allowlist
from skillq.catalog.manifest import NAME_PATTERN
from skillq.errors import SkillqError
from skillq.results import Record
from skillq.storage.operations import Argument, Operation, ScriptCall, decode_hash_reply

_PIN_FIELD_PREFIX = "pin:"


class Project(Record):
    """A project's settings. A project that was never configured has the defaults."""

    name: str
    adhoc: bool = False
    """Whether the project may run unpublished workflows."""
    webhook_hosts: list[str] = []
    """Patterns of the hosts to which its webhooks may go."""
    webhook_secret: str = ""
    pins: list[str] = []
    """The versions that its calls get unless they name one, as NAME@VERSION."""


def normalize_project_name(name: str) -> str:
    """Return `name` in lower case. Raise INVALID_INPUT if it is not a valid project name."""
    if not re.fullmatch(NAME_PATTERN, name):
        raise SkillqError(
            "INVALID_INPUT", f"A project name must consist of letters, digits and . _ -, got {name!a:.60}."
        )
    return name.lower()


def get_project(name: str) -> Operation[Project]:
    """Return the settings of the project `name`, which must be normalized."""
    fields = decode_hash_reply((yield ScriptCall("get_project", [name])))
    pins = [
        f"{field.removeprefix(_PIN_FIELD_PREFIX)}@{version}"
        for field, version in fields.items()
        if field.startswith(_PIN_FIELD_PREFIX) and version
    ]
    return Project(
        name=name,
        adhoc=fields.get("adhoc") == "1",
        webhook_hosts=fields.get("webhook_hosts", "").split(),
        webhook_secret=fields.get("secret", ""),
        pins=sorted(pins),
    )


def update_project(
    name: str, adhoc: bool | None = None, webhook_hosts: Sequence[str] | None = None, new_secret: bool = False
) -> Operation[Project]:
    """Change the settings that are not None, and return all of the project's settings.

    A webhook secret is generated with `new_secret`, and when the project first gets `webhook_hosts`.
    """
    project = yield from get_project(normalize_project_name(name))
    fields_and_values: list[Argument] = []
    if adhoc is not None:
        fields_and_values += ["adhoc", int(adhoc)]
    if webhook_hosts is not None:
        try:
            host_allowlist.Allowlist(webhook_hosts)
        except ValueError as error:
            raise SkillqError("INVALID_INPUT", f"{error}.") from None
        fields_and_values += ["webhook_hosts", " ".join(webhook_hosts)]
    if new_secret or (webhook_hosts and not project.webhook_secret):
        fields_and_values += ["secret", f"whsec_{base64.b64encode(secrets.token_bytes(32)).decode()}"]
    if not fields_and_values:
        return project
    yield ScriptCall("update_project", [project.name, *fields_and_values])
    return (yield from get_project(project.name))


def register_granted_patterns(patterns: Iterable[str] = ()) -> Operation[list[str]]:
    """Add `patterns` to the patterns of skill names that only the operator may publish, and return them all."""
    return [pattern.decode() for pattern in (yield ScriptCall("register_granted_patterns", list(patterns)))]
