"""Completion webhooks: the URLs that a project may use, the queue of deliveries, and their signatures.

Signatures follow the Standard Webhooks specification. Workers send the requests.
"""

import base64
import hmac
import time
from typing import NamedTuple
from urllib.parse import SplitResult, urlsplit

from skillq.auth.projects import Project
from skillq.errors import SkillqError
from skillq.host_allowlist import Allowlist
from skillq.storage.operations import Operation, ScriptCall

_MAX_URL_LENGTH = 2000
_DEFAULT_PORTS = {"http": 80, "https": 443}


class WebhookDelivery(NamedTuple):
    """A finished job's result that is due to be sent."""

    job_id: str
    project: str
    url: str
    body: bytes


def parse_webhook_url(project: Project, url: object) -> tuple[SplitResult, str, int]:
    """Return the parts, the host and the port of `url`.

    Raise INVALID_INPUT if `url` is malformed, and FORBIDDEN if `project.webhook_hosts` does not allow it.
    """
    try:
        if not isinstance(url, str) or len(url) > _MAX_URL_LENGTH:
            raise ValueError
        if not url.isascii() or not url.isprintable() or " " in url:
            raise ValueError
        parts = urlsplit(url)
        host = parts.hostname
        if not host or parts.scheme not in _DEFAULT_PORTS or "@" in parts.netloc:
            raise ValueError
        port = parts.port or _DEFAULT_PORTS[parts.scheme]
        is_allowed = Allowlist(project.webhook_hosts).allows_name(host, port)
    except ValueError:  # The message does not quote `url`, which may contain credentials.
        message = (
            f"webhook must be an http or https URL of at most {_MAX_URL_LENGTH:,} characters, without credentials."
        )
        raise SkillqError("INVALID_INPUT", message) from None
    if not is_allowed:
        command = f"skillq projects set {project.name} --webhook-host {parts.netloc}"
        raise SkillqError("FORBIDDEN", f"Webhooks may not go to {parts.netloc}. The operator allows it with: {command}")
    return parts, host, port


def build_signed_headers(project: Project, job_id: str, body: bytes) -> dict[str, str]:
    """Return the headers of a request that delivers `body` now, signed with `project.webhook_secret`."""
    timestamp = str(int(time.time()))
    key = base64.b64decode(project.webhook_secret.removeprefix("whsec_"))
    signature = hmac.digest(key, f"{job_id}.{timestamp}.".encode() + body, "sha256")
    return {
        "webhook-id": job_id,
        "webhook-timestamp": timestamp,
        "webhook-signature": f"v1,{base64.b64encode(signature).decode()}",
        "Content-Type": "application/json",
        "User-Agent": "skillq",
    }


def claim_webhook(lease_s: float) -> Operation[WebhookDelivery | None]:
    """Claim a due delivery, or return None. It becomes due again unless its outcome is recorded within `lease_s`."""
    while (reply := (yield ScriptCall("claim_webhook", [lease_s]))) is not None:
        if reply:  # An empty reply means that the script discarded the delivery of a deleted job.
            job_id, project, url, body = reply
            return WebhookDelivery(job_id=job_id.decode(), project=project.decode(), url=url.decode(), body=body)
    return None


def record_webhook_delivery(job_id: str, status_text: str, *, should_retry: bool) -> Operation[None]:
    """Store `status_text` on the job. With `should_retry`, schedule another attempt unless the last one is used."""
    yield ScriptCall("record_webhook_delivery", [job_id, status_text, int(should_retry)])
