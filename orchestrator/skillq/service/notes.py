"""Notes: small JSON values with a time to live, in which the agent keeps conversations and preferences.

A project's unrestricted tokens share their notes. A conversation quotes the inputs of jobs, so a restricted token
shares notes only with the tokens that have the same restrictions.
"""

from typing import Any

import msgspec

from skillq.auth.principal import Principal
from skillq.gateway.skill_validator import to_json
from skillq.limits import MAX_NOTE_KB
from skillq.service.restrictions import build_private_key
from skillq.storage.operations import Operation, ScriptCall


def read_note(caller: Principal, key: str, ttl_s: int) -> Operation[Any]:
    """Return the value of the note `key`, or None, and reset its time to live to `ttl_s`."""
    content = yield ScriptCall("get_note", [build_private_key(caller, key), ttl_s])
    return msgspec.json.decode(content) if content else None


def write_note(caller: Principal, key: str, value: Any, ttl_s: int) -> Operation[None]:
    """Store `value` as the note `key` for `ttl_s` seconds. A `value` of None deletes the note."""
    if value is None:
        yield ScriptCall("delete_note", [build_private_key(caller, key)])
    else:
        content = to_json(value, "note", MAX_NOTE_KB * 1024)
        yield ScriptCall("set_note", [build_private_key(caller, key), ttl_s, content])
