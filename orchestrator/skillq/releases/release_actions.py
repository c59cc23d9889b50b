"""The atomic changes to which version of a skill runs. Each function calls one Lua script, and does not authorize.

A change applies only to the state that it was computed from, so a repeated request has no effect. A function returns
False if that state has changed. `stage` is the `since` value of the canary stage that was evaluated; if it is empty,
the stage is not checked. `detail` is the explanation in the release history.
"""

from collections.abc import Mapping

import msgspec

from skillq.storage.operations import Operation, ScriptCall

ReleaseActor = Mapping[str, str]
"""Who makes a change: `by` for the release history, and for a token `project` and `bearer` for the audit log."""
AUTOMATIC_ACTOR: ReleaseActor = {"by": "skillq"}


def widen_canary(name: str, percent: float, actor: ReleaseActor, *, stage: str, detail: str) -> Operation[bool]:
    """Start a new stage in which the canary of `name` gets `percent` of the calls."""
    return bool((yield ScriptCall("widen_canary", [name, stage, percent, msgspec.json.encode(actor), detail])))


def pause_canary(name: str, digest: str, *, stage: str) -> Operation[bool]:
    """Route no calls to the function canary `digest` until a worker registers it again."""
    is_paused = yield ScriptCall("pause_canary", [name, digest, stage])
    yield from _reroute_canary_jobs(digest)
    return bool(is_paused)


def promote_canary(
    name: str, digest: str, actor: ReleaseActor, *, stage: str = "", detail: str = ""
) -> Operation[bool]:
    """Make the canary `digest` the latest version of `name`."""
    return bool((yield ScriptCall("promote_canary", [name, digest, stage, msgspec.json.encode(actor), detail])))


def roll_back_version(
    name: str,
    digest: str,
    actor: ReleaseActor,
    *,
    target_digest: str = "",
    stage: str = "",
    detail: str = "",
    private_detail: str = "",
) -> Operation[bool]:
    """Withdraw `digest`, which is the canary of `name`, or its latest version if `target_digest` is to replace it.

    `private_detail` replaces `detail` for administrators and for the project that published the skill.
    """
    arguments = [name, digest, target_digest, stage, msgspec.json.encode(actor).decode(), detail, private_detail]
    is_rolled_back = yield ScriptCall("roll_back_version", arguments)
    yield from _reroute_canary_jobs(digest)
    return bool(is_rolled_back)


def remove_version(name: str, digest: str, actor: ReleaseActor, *, project_pins: Mapping[str, str]) -> Operation[bool]:
    """Remove the version `digest` of `name`.

    Raise CONFLICT if it is the latest version, the canary or pinned, or if the pins are no longer `project_pins`.
    """
    arguments = [name, digest, " ".join(project_pins.values()), msgspec.json.encode(actor).decode()]
    return bool((yield ScriptCall("remove_version", arguments)))


def set_project_pin(name: str, project: str, pin: str) -> Operation[bool]:
    """Make `pin` the default version of `name` for `project`. An empty `pin` removes the project's pin."""
    return bool((yield ScriptCall("set_project_pin", [name, project, pin])))


def _reroute_canary_jobs(digest: str) -> Operation[None]:
    """Move the unstarted jobs of the withdrawn canary `digest` to the stable version, one batch in each script call."""
    while (yield ScriptCall("reroute_canary_jobs", [digest])):
        pass
