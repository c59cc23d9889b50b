"""Load the console's static files. They need no token, because all the data that they show comes from the API."""

from importlib.resources import files
from pathlib import Path

from starlette.responses import Response

_CONSOLE_DIRECTORY = Path(str(files("skillq") / "console"))
# `mimetypes` depends on the machine's configuration, and a browser refuses a module with the wrong media type.
_MEDIA_TYPES = {".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_CONTENT_SECURITY_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; base-uri 'none'; "
    "form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'; trusted-types 'none'"
)
_HEADERS = {
    "content-security-policy": _CONTENT_SECURITY_POLICY,
    "x-content-type-options": "nosniff",
    "referrer-policy": "no-referrer",
    "cache-control": "no-cache",
    "cross-origin-opener-policy": "same-origin",
}


def load_console_files() -> dict[str, Response]:
    """Return a reusable response for each of the console's files, by URL path."""
    responses = {"/": Response((_CONSOLE_DIRECTORY / "index.html").read_bytes(), 200, _HEADERS, "text/html")}
    for suffix, media_type in _MEDIA_TYPES.items():
        for file in _CONSOLE_DIRECTORY.rglob(f"*{suffix}"):
            url_path = f"/console/{file.relative_to(_CONSOLE_DIRECTORY).as_posix()}"
            responses[url_path] = Response(file.read_bytes(), 200, _HEADERS, media_type)
    return responses
