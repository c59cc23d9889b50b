"""The two lossy text conversions. Call them where data enters skillq, and treat text as valid after that."""


def sanitize_text(text: str) -> str:
    """Return `text` with each lone surrogate, which UTF-8 cannot encode, replaced by a question mark."""
    return text.encode(errors="replace").decode()


def decode_utf8(content: bytes) -> str:
    """Decode `content`, which may be truncated or binary. Invalid bytes become U+FFFD."""
    return content.decode(errors="replace")
