"""Templates: JSON values whose strings contain `${{ expression }}`.

Only the value that an author wrote is searched for expressions. The data that they return never is.
"""

import re
from collections.abc import Iterator
from typing import Any

import msgspec

from skillq.expressions.compiler import Evaluator, Expression, Variables
from skillq.expressions.errors import ExpressionError
from skillq.expressions.functions import CostBudget

TemplatePath = tuple[str | int, ...]
"""The keys and indexes that lead to a string in a template."""

# A complete string literal, a brace, or the quotation mark of an unterminated string.
_TOKEN = re.compile(r"""'(?:\\.|[^\\'])*+'|"(?:\\.|[^\\"])*+"|[{}'"]""")


class Template:
    def __init__(self, value: Any) -> None:
        self.expressions: list[tuple[TemplatePath, Expression]] = []
        self.expressions_by_path: dict[TemplatePath, list[Expression]] = {}
        self.whole_expressions: dict[TemplatePath, Expression] = {}
        """The strings that are one expression and nothing else. Their value keeps its type."""
        self.errors: list[tuple[TemplatePath, ExpressionError]] = []
        """The expressions that did not compile. A template with errors must not be rendered."""
        self._evaluator = self._compile_value(value, ())

    def render_value(self, variables: Variables) -> Any:
        """Return the value with its expressions evaluated, under one shared cost budget. Raises ExpressionError."""
        return self._evaluator(variables, CostBudget())

    def _compile_value(self, value: Any, path: TemplatePath) -> Evaluator:
        if isinstance(value, dict):
            fields = {key: self._compile_value(item, (*path, key)) for key, item in value.items()}
            return lambda variables, budget: {key: field(variables, budget) for key, field in fields.items()}
        if isinstance(value, list):
            items = [self._compile_value(item, (*path, index)) for index, item in enumerate(value)]
            return lambda variables, budget: [item(variables, budget) for item in items]
        try:
            segments = list(_split_segments(value)) if isinstance(value, str) else []
        except ExpressionError as error:
            self.errors.append((path, error))
            segments = []
        expressions = [segment for segment in segments if isinstance(segment, Expression)]
        if not expressions:
            return lambda variables, budget: value
        self.expressions += [(path, expression) for expression in expressions]
        self.expressions_by_path[path] = expressions
        if len(expressions) == 1 and not f"{segments[0]}{segments[2]}".strip():
            self.whole_expressions[path] = expressions[0]
            return expressions[0].evaluate_to_json
        return lambda variables, budget: "".join(
            segment if isinstance(segment, str) else to_text(segment.evaluate_to_json(variables, budget))
            for segment in segments
        )


def to_text(value: Any) -> str:
    """Return `value` as it is interpolated into text: a string as it is, and anything else as JSON."""
    return value if isinstance(value, str) else msgspec.json.encode(value).decode()


def _split_segments(text: str) -> Iterator[str | Expression]:
    """Yield literal text and expressions alternately. The first and last segments are text, and may be empty."""
    position = 0
    while (start := text.find("${{", position)) >= 0:
        end = _find_closing_braces(text, start)
        yield text[position:start]
        yield Expression(text[start + len("${{") : end])
        position = end + len("}}")
    yield text[position:]


def _find_closing_braces(text: str, start: int) -> int:
    """Return the index of the `}}` that closes the `${{` at `start`. Braces in strings and maps do not count."""
    depth = 0
    for token in _TOKEN.finditer(text, start + len("${{")):
        if token[0] in ("'", '"'):
            break
        if depth == 0 and text.startswith("}}", token.start()):
            return token.start()
        if token[0] == "{":
            depth += 1
        elif token[0] == "}":
            depth -= 1
    error = ExpressionError("a brace or a quotation mark is never closed")
    error.source = text[start:]
    raise error
