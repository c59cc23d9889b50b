"""Run cel-spec's simple conformance suite against the expression evaluator.

    python benchmarks/cel_conformance.py CEL_SPEC/tests/simple/testdata [--show different|refused]

A case passes if it gives the specified value, or an error where one is specified. It is refused if it gives an error
in place of a value. Numbers are compared by value, because there is one kind of number. Types and
durations are compared in their JSON form.
"""

import argparse
import ast
import re
from collections import Counter
from collections.abc import Iterator
from decimal import Decimal
from pathlib import Path
from typing import Any

from skillq.expressions import CostBudget, Expression, ExpressionError

Message = dict[str, list[Any]]

CORE_FILES = "basic comparisons conversions fields fp_math integer_math lists logic macros parse plumbing string"
CORE_FILES += " string_ext timestamps"
TYPE_NAMES = dict.fromkeys(("int", "uint", "double"), "number") | {"null_type": "null"}
TYPE_NAMES |= {"google.protobuf.Timestamp": "timestamp", "google.protobuf.Duration": "duration"}
_TOKEN = re.compile(r"""#.*|"(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'|\[[\w./]+\](?=\s*:?\s*[{<\w"'-])|[\w.+-]+|\S""")


class NotJsonError(Exception):
    """The value is bytes, a message, or a map whose keys are not strings."""


def parse_message(tokens: list[str]) -> Message:
    """Parse protobuf text format without its schema. `tokens` is reversed, and is consumed."""
    message: Message = {}
    while tokens and (name := tokens.pop()) not in ("}", ">"):
        if name not in (",", ";"):
            if tokens[-1] == ":":
                tokens.pop()
            message.setdefault(name, []).extend(parse_values(tokens))
    return message


def parse_values(tokens: list[str]) -> list[Any]:
    token = tokens.pop()
    if token in ("{", "<"):
        return [parse_message(tokens)]
    if token == "[":
        values = []
        while tokens[-1] != "]":
            values += parse_values(tokens)
            if tokens[-1] == ",":
                tokens.pop()
        tokens.pop()
        return values
    if token[0] not in "\"'":
        return [token]
    content = unescape_string(token)
    while tokens and tokens[-1][0] in "\"'":
        content += unescape_string(tokens.pop())
    return [content]


def unescape_string(token: str) -> bytes:
    def decode_escape(match: re.Match[bytes]) -> bytes:
        escape = match[0].decode().replace("\\?", "?")
        text: str = ast.literal_eval(f'"{escape}"')
        return text.encode("utf-8" if escape[1:2] in ("u", "U") else "latin-1")

    return re.sub(rb"\\(u\w{4}|U\w{8}|x\w\w|[0-7]{1,3}|.)", decode_escape, token[1:-1].encode())


def convert_value(message: Message) -> Any:
    ((kind, (value,)),) = message.items()
    match kind:
        case "int64_value" | "uint64_value":
            return int(value, 0)
        case "double_value":
            return float(value)
        case "string_value":
            return value.decode()
        case "bool_value":
            return value == "true"
        case "null_value":
            return None
        case "type_value":
            return TYPE_NAMES.get(value.decode(), value.decode())
        case "object_value" if duration := value.get("[type.googleapis.com/google.protobuf.Duration]"):
            seconds, nanoseconds = (Decimal(duration[0].get(name, ["0"])[0]) for name in ("seconds", "nanos"))
            return f"{(seconds + nanoseconds / 10**9).normalize():f}s"
        case "list_value":
            return [convert_value(item) for item in value.get("values", ())]
        case "map_value" if all("string_value" in entry["key"][0] for entry in value.get("entries", ())):
            return {convert_value(e["key"][0]): convert_value(e["value"][0]) for e in value.get("entries", ())}
    raise NotJsonError(f"{kind}: {value}")


def is_same_value(actual: Any, expected: Any) -> bool:
    if isinstance(actual, list) and isinstance(expected, list):
        return len(actual) == len(expected) and all(map(is_same_value, actual, expected))
    if isinstance(actual, dict) and isinstance(expected, dict):
        return actual.keys() == expected.keys() and all(is_same_value(actual[key], expected[key]) for key in actual)
    return isinstance(actual, bool) == isinstance(expected, bool) and bool(actual == expected)


def run_case(case: Message) -> tuple[str, str]:
    """Return the outcome, and a description of the actual and expected values."""
    try:
        bindings = case.get("bindings", ())
        if any("object_value" in each["value"][0]["value"][0] for each in bindings):
            return "not applicable", ""
        variables = {each["key"][0].decode(): convert_value(each["value"][0]["value"][0]) for each in bindings}
    except (NotJsonError, KeyError):
        return "not applicable", ""
    if "container" in case or any("." in name for name in variables) or "check_only" in case:
        return "not applicable", ""
    expects_error = "eval_error" in case or "any_eval_errors" in case
    try:
        actual = Expression(case["expr"][0].decode()).evaluate_to_json(variables, CostBudget())
    except ExpressionError as error:
        return "passed" if expects_error else "refused", error.args[0]
    if expects_error:
        return "different", f"{actual!r}, expected an error"
    typed_value = case["typed_result"][0].get("result") if "typed_result" in case else None
    try:
        expected = convert_value((case.get("value") or typed_value or [{"bool_value": ["true"]}])[0])
    except NotJsonError as error:
        return "different", f"{actual!r}, expected {error}"
    return "passed" if is_same_value(actual, expected) else "different", f"{actual!r}, expected {expected!r}"


def read_cases(path: Path) -> Iterator[Message]:
    tokens = [token for token in _TOKEN.findall(path.read_text("utf-8")) if not token.startswith("#")]
    for section in parse_message(tokens[::-1]).get("section", ()):
        yield from section.get("test", ())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--show", choices=["different", "refused"], default="different")
    arguments = parser.parse_args()
    totals = {"core and strings": Counter[str](), "other files": Counter[str]()}
    for path in sorted(arguments.directory.glob("*.textproto")):
        for case in read_cases(path):
            outcome, detail = run_case(case)
            totals["core and strings" if path.stem in CORE_FILES.split() else "other files"][outcome] += 1
            if outcome == arguments.show:
                print(f"{path.stem}: {case['expr'][0].decode()!r}: {detail}")
    for group, counts in totals.items():
        print(f"{group}: {counts.total()} cases, {dict(counts.most_common())}")


if __name__ == "__main__":
    main()
