"""File names are UTF-8 on disk. In an ASCII locale, Python represents their other bytes as surrogate escapes."""

import os


def decode_path(path: os.PathLike[str] | str) -> str:
    """Return a path, or a message that contains one, as text that JSON can hold."""
    return os.fspath(path).encode(errors="surrogateescape").decode(errors="replace")


def encode_path(text: str) -> str:
    """Return the path under which the operating system finds the file named `text`."""
    return os.fsdecode(text.encode(errors="surrogateescape"))
