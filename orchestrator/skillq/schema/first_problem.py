"""Find the first violation in a large invalid value, in time and memory proportional to the value's size.

`iter_errors` builds every error before it returns, at over 1 KB each, and holds the GIL meanwhile. `validate` stops at
the first error, except that it collects all errors beneath `anyOf` and `oneOf`. So those keywords are rewritten.
"""

import re
from typing import Any

import jsonschema_rs

from skillq.schema.compiler import compile_schema
from skillq.schema.violations import Violation, describe_error

MAX_FULLY_REPORTED_BYTES = 64 * 1024
_NULL_SCHEMA = {"type": "null"}


def find_first_violation(schema: dict[str, Any], value: Any, mask_values: bool) -> list[Violation]:
    """Return the violations of the first error in the invalid `value`. With `mask_values`, no value is quoted."""
    try:
        compile_schema(_rewrite_alternatives(schema)).validate(value)
    except jsonschema_rs.ValidationError as error:
        if error.schema_path[-3::2] != ["allOf", "not"]:
            return list(describe_error(error, mask_values))
        return [
            Violation(error.instance_path, "anyOf", "fits none of the allowed forms.")
        ]  # A rewritten keyword failed.
    return [Violation((), "schema", "does not fit the schema.")]


def _rewrite_alternatives(node: Any) -> Any:
    """Return an equivalent schema in which no `anyOf` or `oneOf` can report an error."""
    if isinstance(node, list):
        return [_rewrite_alternatives(item) for item in node]
    if not isinstance(node, dict):
        return node
    rewritten = {keyword: _rewrite_alternatives(value) for keyword, value in node.items()}
    if isinstance(rewritten.get("$ref"), str):
        rewritten["$ref"] = re.sub(r"/(anyOf|oneOf)(?=/\d)", r"/x-\1", rewritten["$ref"])
    for keyword in ("anyOf", "oneOf"):
        if not isinstance(rewritten.get(keyword), list):
            continue
        branches = rewritten[f"x-{keyword}"] = rewritten.pop(keyword)  # A `$ref` may point into a branch.
        if keyword == "anyOf" and len(branches) == 2 and _NULL_SCHEMA in branches:
            equivalent = {"if": _NULL_SCHEMA, "else": branches[1 - branches.index(_NULL_SCHEMA)]}
        else:
            equivalent = {"not": {"not": {keyword: branches}}}
        rewritten["allOf"] = [*rewritten.get("allOf", ()), equivalent]
    return rewritten
