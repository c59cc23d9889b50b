"""Create, authenticate, list and revoke tokens. Redis holds only the hash of a token, `skq_ID_SECRET`."""

import hashlib
import math
import re
import secrets
from collections.abc import Sequence
from datetime import UTC, datetime, timedelta

import msgspec

from skillq.auth import projects
from skillq.auth.principal import OPERATOR, Permission, Principal
from skillq.catalog.manifest import parse_rate
from skillq.errors import SkillqError
from skillq.storage.keys import TOKEN_HASH_PREFIX, TOKENS_KEY
from skillq.storage.operations import HashRead, Operation, RedisCommand, ScriptCall
from skillq.text import sanitize_text

_decode_principal = msgspec.json.Decoder(Principal).decode


def create_token(
    project: str,
    *,
    name: str = "",
    allow: Sequence[str] = (),
    domains: Sequence[str] = (),
    rights: Sequence[Permission] = (),
    rate: str | None = None,
    max_open: int | None = None,
    expires: timedelta | datetime | None = None,
) -> Operation[tuple[str, Principal]]:
    """Create a token for `project`. Return the token, which cannot be recovered later, and its record.

    `expires` is a lifetime or a point in time. The other parameters are the fields of `Principal`.
    """
    project = projects.normalize_project_name(project)
    if project == OPERATOR.project:
        raise SkillqError(
            "INVALID_INPUT", f'The project "{project}" is reserved for clients with the Redis URL. Choose another name.'
        )
    now = yield from _get_redis_time()
    expires_at = now + expires if isinstance(expires, timedelta) else expires
    if expires_at and expires_at <= now:
        raise SkillqError("INVALID_INPUT", f"expires must be in the future, got {expires_at.isoformat()}.")
    try:
        rate_jobs, rate_s = parse_rate(rate) if rate else (None, None)
    except ValueError as error:
        raise SkillqError("INVALID_INPUT", f"rate is invalid: {error}.") from None
    token_id = secrets.token_hex(6)
    token = f"skq_{token_id}_{secrets.token_hex(24)}"
    principal = Principal(
        project=project,
        id=token_id,
        name=name,
        allow=list(allow),
        domains=[domain.lower() for domain in domains],
        rights=list(rights),
        rate=rate,
        rate_jobs=rate_jobs,
        rate_s=rate_s,
        max_open=max_open,
        created_at=now,
        expires_at=expires_at,
        sha256=_hash_token(token),
    )
    expires_at_s = math.ceil(expires_at.timestamp()) if expires_at else ""
    yield ScriptCall("save_token", [token_id, project, principal.sha256, msgspec.json.encode(principal), expires_at_s])
    return token, principal


def authenticate_token(token: str) -> Operation[Principal]:
    """Return the principal of `token`. Raise UNAUTHORIZED if it is empty, unknown, expired or revoked."""
    if not token:
        problem = "Set SKILLQ_TOKEN, or send `Authorization: Bearer TOKEN`"
    elif record := (yield HashRead(TOKEN_HASH_PREFIX + _hash_token(token), "record")):
        return _decode_principal(record)
    else:
        problem = "The token is invalid, has expired or was revoked"
    raise SkillqError("UNAUTHORIZED", f"{problem}. The operator creates one with `skillq tokens create PROJECT`.")


def get_principal(token_id: str | bytes | None, must_be_valid: bool = False) -> Operation[Principal]:
    """Return the principal of the `token_id` that a job or a schedule stores, or the operator if it is empty.

    Raise UNAUTHORIZED if the id is unknown or, with `must_be_valid`, if the token has expired or was revoked.
    """
    if not token_id:
        return OPERATOR
    record = yield HashRead(TOKENS_KEY, token_id.decode() if isinstance(token_id, bytes) else token_id)
    if record:
        principal = _decode_principal(record)
        if not must_be_valid or (yield HashRead(TOKEN_HASH_PREFIX + principal.sha256, "record")):
            return principal
    raise SkillqError("UNAUTHORIZED", "The token that created this request has expired or was revoked.")


def list_tokens() -> Operation[list[Principal]]:
    """Return the records of all tokens, including expired and revoked ones, by project and creation time."""
    principals = map(_decode_principal, (yield ScriptCall("list_tokens")))
    return sorted(principals, key=lambda principal: (principal.project, principal.created_at))


def revoke_token(token_or_id: str) -> Operation[Principal]:
    """Revoke a token, given whole or by its id, and return its record. Revoking it again changes nothing."""
    token_id = re.sub(r"^skq_(\w{12})_.*", r"\1", token_or_id.strip())
    record = (yield HashRead(TOKENS_KEY, token_id)) if re.fullmatch("[0-9a-f]{12}", token_id) else None
    if record is None:  # The message does not quote `token_or_id`, which may be a secret.
        raise SkillqError("INVALID_INPUT", "There is no such token. `skillq tokens list` shows the token ids.")
    principal = _decode_principal(record)
    principal.revoked_at = principal.revoked_at or (yield from _get_redis_time())
    yield ScriptCall("revoke_token", [token_id, principal.project, principal.sha256, msgspec.json.encode(principal)])
    return principal


def _hash_token(token: str) -> str:
    """Return the SHA-256 of `token`. A token is long and random, so it needs no salt and no slow hash."""
    return hashlib.sha256(sanitize_text(token).encode()).hexdigest()


def _get_redis_time() -> Operation[datetime]:
    seconds, _ = yield RedisCommand(["TIME"])
    return datetime.fromtimestamp(int(seconds), UTC)
