"""Track the `writeOnly` values of a run, so that their marking follows them into steps, questions and errors."""

from collections.abc import Iterable, Iterator
from typing import Any

import msgspec

from skillq.expressions import Template
from skillq.gateway.masking import ValueMasker
from skillq.schema.introspection import SchemaNode

_MAX_UNFILTERED_COUNT = 64


class SecretValues:
    def __init__(self) -> None:
        self._values_by_length: dict[int, dict[bytes, str]] = {}
        """Each value, keyed by its escaped form inside a JSON string, and grouped by the length of that form."""
        self._count = 0

    def __bool__(self) -> bool:
        return self._count > 0

    def add_values(self, values: Iterable[str]) -> None:
        for value in values:
            escaped = msgspec.json.encode(value.strip())[1:-1]
            values_of_length = self._values_by_length.setdefault(len(escaped), {})
            if escaped not in values_of_length:
                self._count += 1
            values_of_length[escaped] = value

    def select_for(self, json_text: bytes) -> list[str]:
        """Return the values that a job with the JSON `json_text` must mask.

        While they are few, that is all of them, which also covers encoded values and values in files. Otherwise it
        is those that occur in the text, so that a `for_each` with a secret for each item takes linear time.
        """
        selected: list[str] = []
        for length, values in self._values_by_length.items():
            if self._count <= _MAX_UNFILTERED_COUNT:
                selected += values.values()
            elif len(values) <= len(json_text):
                selected += (value for escaped, value in values.items() if escaped in json_text)
            else:
                windows = {json_text[start : start + length] for start in range(len(json_text) - length + 1)}
                selected += (values[window] for window in windows if window in values)
        return selected

    def mask_message(self, message: Any) -> Any:
        """Return `message`, which is an approval question or an error's message or details, with the values masked."""
        if not self:
            return message
        return ValueMasker(self.select_for(msgspec.json.encode(message))).mask_value(message, is_message=True)


def find_secret_references(params: Template, input_node: SchemaNode, variables: dict[str, Any]) -> Iterator[str]:
    """Yield the values of `variables` that `params` passes whole into a `writeOnly` field of `input_node`."""
    for path, expression in params.whole_expressions.items():
        field_node = input_node
        for key in path:
            if not field_node.write_only:
                field_node = field_node.get_field(key) if isinstance(key, str) else field_node.items
        if len(expression.references) != 1:
            continue
        value: Any = variables
        for name in expression.references[0].path:
            value = value.get(name) if isinstance(value, dict) else None
        masker = ValueMasker()
        masker.mask_write_only_fields(value, field_node)
        yield from masker.plain_values
