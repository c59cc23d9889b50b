import contextlib
import json
import re
from decimal import Decimal
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from skillq import web

INLINE_BYTES = 50_000
PREVIEW_CHARACTERS = 2000


def run(url: str, headers: dict[str, str] | None = None) -> dict[str, Any]:
    response = web.request(url, headers=headers)
    content_type = response.headers.get_content_type()
    content = response.content
    result = {"url": response.url, "status": response.status, "content_type": content_type, "size": len(content)}
    text = None
    if content_type.startswith("text/") or content_type.endswith(("json", "xml")):
        with contextlib.suppress(LookupError, UnicodeError):
            text = content.decode(response.headers.get_content_charset("utf-8")).removeprefix("\ufeff")
    if text is not None and len(content) <= INLINE_BYTES:
        with contextlib.suppress(ValueError):
            if content_type.endswith("json"):
                return result | {"json": json.loads(text, parse_float=parse_number, parse_constant=str)}
        return result | {"text": text}

    name = re.sub(r"[^\w.-]", "_", Path(urlsplit(response.url).path).name)[-100:].lstrip(".") or "download"
    Path(name).write_bytes(content)
    return result | {"file": name} | ({"preview": text[:PREVIEW_CHARACTERS]} if text else {})


def parse_number(literal: str) -> float | str:
    """Return the JSON number `literal` as a float, or as text if a float would round it."""
    return float(literal) if Decimal(repr(float(literal))) == Decimal(literal) else literal
