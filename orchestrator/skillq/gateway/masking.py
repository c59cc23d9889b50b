"""Masks secret values, such as those of `writeOnly` fields, wherever they recur in text or JSON values."""

import base64
import json
import os
import re
from collections.abc import Collection, Iterable, Iterator
from typing import Any
from urllib.parse import quote, quote_plus

import msgspec

from skillq.gateway.secret_matching import Span, find_spans, is_short, merge_spans
from skillq.gateway.skill_validator import SkillValidator
from skillq.schema.introspection import SchemaNode

MASK = "***"
_MIN_SEARCHED_CHARS = 4
"""A shorter value is masked only in its own field. Elsewhere it would match too much."""
_MIN_FRAGMENT_CHARS = 8
_MIN_BASE64_BYTES = 6
_MIN_TRUNCATED_MESSAGE_CHARS = 200
_ELLIPSIS = re.compile(r"…|\.\.\.")


class ValueMasker:
    """A growing set of secret values and secret field names. It is false while there is nothing to mask."""

    def __init__(self, values: Iterable[str] = ()) -> None:
        self.variants: list[str] = []
        """Every value in each of its encodings, the longest first."""
        self.plain_values: set[str] = set()
        """Every value, without its encodings."""
        self._variant_set: set[str] = set()
        self._field_names: set[str] = set()
        self.add_values(values)

    @classmethod
    def from_input(cls, validator: SkillValidator, job_input: Any) -> "ValueMasker":
        """Return a masker for the `writeOnly` values of `job_input`, which is decoded, JSON bytes, or an exception."""
        masker = cls()
        if validator.has_secrets and not isinstance(job_input, Exception):
            value = msgspec.json.decode(job_input) if isinstance(job_input, bytes) else job_input
            masker.mask_write_only_fields(value, validator.input_node)
        return masker

    def __bool__(self) -> bool:
        return bool(self.variants or self._field_names)

    def add_values(self, values: Iterable[str]) -> None:
        values = set(values)
        self.plain_values |= values
        new_variants = {
            variant for value in values for variant in _list_variants(value) if len(variant) >= _MIN_SEARCHED_CHARS
        }
        if new_variants:
            # The update and the copy are each atomic, because an agent adds values from several threads.
            self._variant_set |= new_variants
            self.variants = sorted(self._variant_set.copy(), key=len, reverse=True)

    def add_write_only_names(self, schema: SchemaNode) -> None:
        """Mask any field that is named like a `writeOnly` field of `schema`. For a step that may not have started."""
        self._field_names |= {name for name, node in schema.fields.items() if node.write_only}

    def mask_write_only_fields(self, value: Any, schema: SchemaNode) -> Any:
        """Return `value` with the `writeOnly` fields of `schema` masked, and add their values to the secrets."""
        secret_values: list[str] = []
        masked_value = _mask_fields(value, schema, secret_values)
        self.add_values(secret_values)
        return masked_value

    def mask_text(self, text: str, is_lowercased: bool = False) -> str:
        """Mask each secret in `text`. Set `is_lowercased` if `text` has been converted to lower case."""
        variants = [variant.lower() for variant in self.variants] if is_lowercased else self.variants
        spans = [span for variant in variants if variant in text for span in find_spans(text, variant)]
        return _replace_spans(text, spans)

    def mask_message(self, text: str) -> str:
        """Like `mask_text`, and also mask the fragment of a secret that truncation left at an ellipsis or the end."""
        text = self.mask_text(text)
        cuts = [match.span() for match in _ELLIPSIS.finditer(text)] if self.variants else []
        if len(text) >= _MIN_TRUNCATED_MESSAGE_CHARS:
            cuts.append((len(text), len(text)))
        long_variants = [variant for variant in self.variants if not is_short(variant)]
        spans = [span for variant in long_variants for cut in cuts for span in _find_fragments(text, variant, cut)]
        return _replace_spans(text, spans)

    def mask_value(self, value: Any, *, is_message: bool = False) -> Any:
        """Mask a JSON `value`. A number is masked only if it equals a secret. `is_message` selects `mask_message`."""
        if not self:
            return value
        if isinstance(value, str):
            return self.mask_message(value) if is_message else self.mask_text(value)
        if isinstance(value, dict):
            masked_items = (
                MASK if key in self._field_names else self.mask_value(item, is_message=is_message)
                for key, item in value.items()
            )
            return dict(zip(self.mask_names(value), masked_items, strict=True))
        if isinstance(value, list):
            return [self.mask_value(item, is_message=is_message) for item in value]
        if type(value) in (int, float) and str(value).removesuffix(".0") in self._variant_set:
            return MASK
        return value

    def mask_names(self, names: Collection[str]) -> list[str]:
        """Mask keys or file `names`. Names that would become equal get a numeric suffix, so that no entry is lost."""
        masked_names: list[str] = []
        used_names = set(names)
        suffix = 1
        for name in names:
            masked_name = self.mask_text(name)
            unique_name = masked_name
            while masked_name != name and unique_name in used_names:
                suffix += 1
                unique_name = f"{masked_name} ({suffix})"
            used_names.add(unique_name)
            masked_names.append(unique_name)
        return masked_names


def mask_input(validator: SkillValidator, job_input: Any) -> Any:
    """Return the decoded `job_input` with its `writeOnly` fields masked, and their values wherever they recur in it."""
    if not validator.has_secrets:
        return job_input
    masker = ValueMasker()
    return masker.mask_value(masker.mask_write_only_fields(job_input, validator.input_node))


def _replace_spans(text: str, spans: list[Span]) -> str:
    if not spans:
        return text
    offsets = [0, *(offset for span in merge_spans(spans) for offset in span), len(text)]
    return MASK.join(text[start:end] for start, end in zip(offsets[::2], offsets[1::2], strict=True))


def _find_fragments(text: str, secret: str, cut: Span) -> Iterator[Span]:
    """Find a prefix of `secret` that ends where `cut` starts, and a suffix that starts where `cut` ends."""
    cut_start, cut_end = cut
    start = text.find(secret[:_MIN_FRAGMENT_CHARS], max(cut_start - len(secret), 0), cut_start)
    if start >= 0 and secret.startswith(text[start:cut_start]):
        yield start, cut_start
    start = text.rfind(secret[-_MIN_FRAGMENT_CHARS:], cut_end, cut_end + len(secret))
    if start >= 0 and secret.endswith(text[cut_end : start + _MIN_FRAGMENT_CHARS]):
        yield cut_end, start + _MIN_FRAGMENT_CHARS


def _mask_fields(value: Any, node: SchemaNode, secret_values: list[str]) -> Any:
    """Return `value` with its `writeOnly` parts masked, and append the scalars that they held to `secret_values`."""
    if node.write_only and value is not None:
        secret_values += _iter_scalars(value)
        return MASK
    if isinstance(value, dict) and not node.is_unconstrained:
        return {key: _mask_fields(item, node.get_field(key), secret_values) for key, item in value.items()}
    if isinstance(value, list) and not node.is_unconstrained:
        prefix_nodes = node.prefix_items
        return [
            _mask_fields(item, prefix_nodes[index] if index < len(prefix_nodes) else node.items, secret_values)
            for index, item in enumerate(value)
        ]
    return value


def _iter_scalars(value: Any) -> Iterator[str]:
    """Yield each string and number inside `value` as text."""
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _iter_scalars(item)
    elif type(value) in (str, int, float):
        yield str(value)


def _list_variants(value: str) -> set[str]:
    """Return `value` as it is, escaped as in JSON and Python, percent-encoded, and in base64."""
    value = value.strip()
    if len(value) < _MIN_SEARCHED_CHARS:
        return set()
    value_bytes = os.fsencode(value)
    variants = {value, json.dumps(value)[1:-1], repr(value)[1:-1]}
    variants |= {quote(value_bytes, safe=""), quote(value_bytes), quote_plus(value_bytes)}
    variants.add(base64.b64encode(value_bytes).decode().rstrip("="))
    # Inside longer base64, as in a Basic header, the value can begin at any of three alignments.
    for offset in range(3):
        aligned_bytes = value_bytes[offset:][: (len(value_bytes) - offset) // 3 * 3]
        if len(aligned_bytes) >= _MIN_BASE64_BYTES:
            variants.add(base64.b64encode(aligned_bytes).decode())
    return variants
