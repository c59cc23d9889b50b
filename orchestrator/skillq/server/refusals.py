"""Write a token's refused requests to the audit log.

Only the server calls this, at the point where it sends the error. Operations nest, and some handle an error
themselves, so recording inside them would count a refusal twice or count one that the caller never received.
"""

import contextlib
from collections import defaultdict
from collections.abc import Iterable

from skillq.auth import audit_log
from skillq.auth.principal import Principal
from skillq.errors import SkillqError
from skillq.storage.async_transport import AsyncRedisTransport


async def record_refusals(
    transport: AsyncRedisTransport, caller: Principal, errors: Iterable[object], skill: object = ""
) -> None:
    """Write one entry, with a count, for each error code in `errors`. Items that are not errors are ignored."""
    errors_by_code = defaultdict(list)
    for error in errors:
        if isinstance(error, SkillqError):
            errors_by_code[error.code].append(error)
    for group in errors_by_code.values():
        with contextlib.suppress(SkillqError):  # The caller must receive the refusal, and not a failure to record it.
            await transport.run(audit_log.record_refusal(caller, skill, group[0], len(group)))
