"""Send an HTTP request from inside a skill, through the sandbox's egress proxy, and raise failures as SkillError.

Published bundles import this module, so its public names must not change.
"""

import http.client
import urllib.error
import urllib.request
from dataclasses import dataclass
from typing import Any
from urllib.parse import quote, urlsplit

from skillq.errors import SkillError

MAX_BYTES = 64 << 20
"""The maximum size of a response body."""
_TIMEOUT_S = 20
_MAX_ERROR_BODY_BYTES = 500


@dataclass
class Response:
    url: str
    status: int
    headers: http.client.HTTPMessage
    content: bytes


class _NoRedirectHandler(urllib.request.HTTPRedirectHandler):
    def redirect_request(self, *_: Any, **__: Any) -> None:
        return None


def request(url: str, body: bytes | None = None, headers: dict[str, str] | None = None) -> Response:
    """Send a GET request to `url`, or a POST request if there is a `body`.

    Only a GET follows redirects, and `headers` are never sent to a redirect's target. Raises SkillError with the code
    INVALID_INPUT, UNREACHABLE, HTTP_ERROR or TOO_LARGE.
    """
    try:
        parts = urlsplit(url)
        if parts.scheme not in ("http", "https") or not parts.hostname or parts.username:
            raise ValueError("url must begin with http:// or https://, and must not contain credentials")
        ascii_host_url = parts._replace(netloc=parts.netloc.encode("idna").decode(), fragment="").geturl()
        quoted_url = quote(ascii_host_url, safe="%/:=&?~+!$,;'@()*[]")
        http_request = urllib.request.Request(quoted_url, data=body, headers={"User-Agent": "skillq"})
        for name, value in (headers or {}).items():
            http_request.add_unredirected_header(name, value)
        handlers = [] if body is None else [_NoRedirectHandler]
        with urllib.request.build_opener(*handlers).open(http_request, timeout=_TIMEOUT_S) as response:
            content = response.read(MAX_BYTES + 1)
            if len(content) > MAX_BYTES:
                raise SkillError("TOO_LARGE", f"{parts.hostname} sent more than {MAX_BYTES >> 20} MB.")
            if response.length:  # The bytes of Content-Length that did not arrive.
                raise http.client.IncompleteRead(b"", response.length)
            return Response(url=response.url, status=response.status, headers=response.headers, content=content)
    except urllib.error.HTTPError as error:
        raise _convert_http_error(error, parts.hostname) from None
    except (ValueError, http.client.InvalidURL) as error:
        raise SkillError("INVALID_INPUT", f"The request cannot be made: {error}.") from None
    except (OSError, http.client.HTTPException) as error:
        reason = getattr(error, "reason", error)
        message = f"No complete response was received from {parts.hostname}: {reason}."
        raise SkillError("UNREACHABLE", message, retryable=True) from None


def _convert_http_error(error: urllib.error.HTTPError, hostname: str | None) -> SkillError:
    body = error.read(_MAX_ERROR_BODY_BYTES).decode(errors="replace")
    # The egress proxy sets this header on its own responses. Its 502 means that it could not connect to the host.
    if error.code == 502 and error.headers.get("Proxy-Status") == "skillq":
        return SkillError("UNREACHABLE", body.strip(), retryable=True)
    retryable = error.code >= 500 or error.code in (408, 429)
    details = {"status": error.code, "body": body}
    return SkillError("HTTP_ERROR", f"{hostname} answered {error.code} {error.reason}.", retryable, details)
