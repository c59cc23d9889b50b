"""Locate the large values in a step's input, so that Redis can store once those that several steps share."""

import hashlib
from collections.abc import Iterator

import msgspec

MIN_BYTES = 4096
_MAX_DEPTH = 6

_decode_members = msgspec.json.Decoder(dict[str, msgspec.Raw] | list[msgspec.Raw]).decode


def locate_large_values(input_json: bytes) -> list[tuple[int, int, str]]:
    """Return (first byte, last byte, hash) for each large value. Positions start at 1, as in shared_values.lua."""
    spans = []
    position = 0
    for value in _list_large_values(input_json, depth=0):
        start = input_json.index(value, position)
        position = start + len(value)
        spans.append((start + 1, position, hashlib.sha256(value).hexdigest()[:32]))
    return spans


def _list_large_values(value: bytes, depth: int) -> Iterator[bytes]:
    """Yield the innermost values that account for most of the size of `value`, in order."""
    large_members: list[bytes] = []
    if depth < _MAX_DEPTH and value.startswith((b"{", b"[")):
        members = _decode_members(value)
        raw_members = members.values() if isinstance(members, dict) else members
        large_members = [bytes(member) for member in raw_members if len(member) >= MIN_BYTES]
    if large_members and len(value) - sum(map(len, large_members)) < max(MIN_BYTES, len(value) // 100):
        for member in large_members:
            yield from _list_large_values(member, depth + 1)
    elif depth == 0 and large_members:
        yield from large_members
    else:
        yield value
