"""Compile an expression's syntax tree into nested closures, and record which variables it reads."""

from collections.abc import Callable, Iterator
from datetime import datetime
from typing import Any, NamedTuple

import msgspec

from skillq.errors import format_suggestion
from skillq.expressions import functions, parser
from skillq.expressions.errors import CostLimitError, ExpressionError
from skillq.expressions.functions import TYPE_IDENTIFIERS, CostBudget, require_boolean
from skillq.expressions.parser import SyntaxNode
from skillq.expressions.times import Timestamp
from skillq.limits import MAX_DEPTH

Variables = dict[str, Any]
Evaluator = Callable[[Variables, CostBudget], Any]

_COMPREHENSIONS = ("map", "filter", "all", "exists", "exists_one")
_MAX_TREE_DEPTH = 2 * MAX_DEPTH
_IGNORED_ERROR_COST = 20


class VariableReference(NamedTuple):
    path: tuple[Any, ...]
    """The name of a variable, followed by the literal keys that are applied to it."""
    is_presence_test: bool
    """Whether it is the argument of `has()`, and so may be absent."""


class Expression:
    def __init__(self, source: str) -> None:
        """Parse and compile `source`. Raises ExpressionError."""
        self.source = source.strip()
        self.references: list[VariableReference] = []
        try:
            tree = parser.parse_expression(self.source)
            self._evaluator = self._compile_node(tree, frozenset(), 0)
        except ExpressionError as error:
            error.source = self.source
            raise
        self.path = _get_variable_path(tree) if self.references else None
        """The path of the reference, if the expression is nothing but one reference."""

    def evaluate_to_json(self, variables: Variables, budget: CostBudget) -> Any:
        """Return the expression's value, converted to JSON types. Raises ExpressionError."""
        try:
            value = self._evaluator(variables, budget)
            if self.path and type(value) in (
                list,
                dict,
            ):  # It is JSON already, and encoding is the fastest way to size it.
                budget.add_cost(len(msgspec.json.encode(value)) // functions.CHARACTERS_PER_COST_UNIT)
                return value
            return functions.to_json_value(value, budget)
        except ExpressionError as error:
            error.source = self.source
            raise

    def _compile_node(self, node: SyntaxNode, bound_names: frozenset[str], depth: int) -> Evaluator:
        """Compile `node`. `bound_names` are the loop variables of the enclosing comprehensions."""
        if depth > _MAX_TREE_DEPTH:
            raise ExpressionError("it is nested too deeply")
        if node.kind == "literal":
            return lambda variables, budget: node.value
        if path := _get_variable_path(node):
            if path[0] not in bound_names and (type_name := TYPE_IDENTIFIERS.get(path)):
                return lambda variables, budget: type_name
            return self._compile_reference(path, bound_names, is_presence_test=False)
        if node.kind == "call" and node.value == "has":
            return self._compile_presence_test(node, bound_names, depth)
        if node.kind == "call" and node.value in _COMPREHENSIONS:
            return self._compile_comprehension(node, bound_names, depth)

        operands = [self._compile_node(child, bound_names, depth + 1) for child in node.children]
        if node.kind == "list":
            return lambda variables, budget: [operand(variables, budget) for operand in operands]
        if node.kind == "map":
            return lambda variables, budget: _build_map([operand(variables, budget) for operand in operands])
        if node.kind == "index":
            container, key = operands
            label = _format_path(_get_variable_path(node.children[0]) or ("the value",))
            return lambda variables, budget: functions.select_item(
                container(variables, budget), key(variables, budget), label
            )
        if node.value == "?:":
            condition, if_true, if_false = operands
            return lambda variables, budget: (
                if_true(variables, budget)
                if require_boolean(condition(variables, budget))
                else if_false(variables, budget)
            )
        if node.value in ("&&", "||"):
            return lambda variables, budget: _evaluate_logical(
                node.value == "||", ((operand, variables) for operand in operands), budget
            )
        if node.value not in functions.FUNCTIONS:
            hint = format_suggestion(node.value, [*functions.FUNCTIONS, *_COMPREHENSIONS])
            if not hint and node.value == "len":
                hint = " Try size()."
            raise ExpressionError(f'there is no function "{node.value}".{hint}'.removesuffix("."))
        return lambda variables, budget: functions.apply_function(
            node.value, [operand(variables, budget) for operand in operands], budget
        )

    def _compile_reference(
        self, path: tuple[Any, ...], bound_names: frozenset[str], is_presence_test: bool
    ) -> Evaluator:
        """Compile a read of `path`, or with `is_presence_test` a test of whether it exists."""
        name = path[0]
        keys_and_labels = [(path[index], _format_path(path[:index])) for index in range(1, len(path))]
        if name not in bound_names:
            self.references.append(VariableReference(path, is_presence_test))

        def read_variable(variables: Variables, budget: CostBudget) -> Any:
            if name not in variables:
                raise ExpressionError(f'"{name}" is not defined')
            value = variables[name]
            for key, label in keys_and_labels:
                if is_presence_test and not functions.has_key(value, key):
                    return False
                value = functions.select_item(value, key, label)
            if is_presence_test:
                return True
            return Timestamp.from_datetime(value) if type(value) is datetime else value

        return read_variable

    def _compile_presence_test(self, node: SyntaxNode, bound_names: frozenset[str], depth: int) -> Evaluator:
        """Compile `has()`. It is false if any key of a path is absent, so `has(steps.a.data.b)` needs no other test."""
        if len(node.children) != 1 or node.children[0].kind != "index":
            raise ExpressionError("has() takes a field, as in has(input.month)")
        (argument,) = node.children
        if path := _get_variable_path(argument):
            return self._compile_reference(path, bound_names, is_presence_test=True)
        container, key = (self._compile_node(child, bound_names, depth + 1) for child in argument.children)
        return lambda variables, budget: functions.has_key(container(variables, budget), key(variables, budget))

    def _compile_comprehension(self, node: SyntaxNode, bound_names: frozenset[str], depth: int) -> Evaluator:
        """Compile `ITEMS.MACRO(NAME, BODY)`, or `ITEMS.map(NAME, CONDITION, BODY)`."""
        macro = node.value
        if len(node.children) not in ((3, 4) if macro == "map" else (3,)) or node.children[1].kind != "name":
            raise ExpressionError(f"{macro} takes a name and an expression, as in rows.{macro}(row, row.paid)")
        items_node, name_node, *inner_nodes = node.children
        name = name_node.value
        evaluate_items = self._compile_node(items_node, bound_names, depth + 1)
        *conditions, body = (self._compile_node(inner, bound_names | {name}, depth + 1) for inner in inner_nodes)
        iteration_cost = sum(map(_count_nodes, inner_nodes))

        def iterate_scopes(variables: Variables, budget: CostBudget) -> Iterator[Variables]:
            """Yield the variables of each iteration. One dictionary is reused."""
            items = evaluate_items(variables, budget)
            if type(items) not in (list, dict):
                raise ExpressionError(f"{macro} takes a list or a map, not a {functions.get_kind(items)}")
            scope = variables.copy()
            for item in items:
                scope[name] = item
                budget.add_cost(iteration_cost)
                yield scope

        def evaluate_comprehension(variables: Variables, budget: CostBudget) -> Any:
            scopes = iterate_scopes(variables, budget)
            if macro == "map":
                return [
                    body(scope, budget)
                    for scope in scopes
                    if not conditions or require_boolean(conditions[0](scope, budget))
                ]
            if macro in ("all", "exists"):
                return _evaluate_logical(macro == "exists", ((body, scope) for scope in scopes), budget)
            matches = [scope[name] for scope in scopes if require_boolean(body(scope, budget))]
            return matches if macro == "filter" else len(matches) == 1

        return evaluate_comprehension


def _evaluate_logical(is_or: bool, operands: Iterator[tuple[Evaluator, Variables]], budget: CostBudget) -> bool:
    """Return the OR, or else the AND, of `operands`. As CEL specifies, errors are ignored if any operand decides it."""
    first_error = None
    for operand, variables in operands:
        try:
            if require_boolean(operand(variables, budget)) is is_or:
                return is_or
        except CostLimitError:
            raise
        except ExpressionError as error:
            budget.add_cost(_IGNORED_ERROR_COST)
            first_error = first_error or error
    if first_error:
        raise first_error
    return not is_or


def _build_map(keys_and_values: list[Any]) -> dict[str, Any]:
    keys = keys_and_values[::2]
    if any(not isinstance(key, str) for key in keys) or len(set(keys)) < len(keys):
        raise ExpressionError("the keys of a map must be distinct strings")
    return dict(zip(keys, keys_and_values[1::2], strict=True))


def _get_variable_path(node: SyntaxNode) -> tuple[Any, ...] | None:
    """Return `("a", "b", 0)` for `a.b[0]`, or None unless `node` is a variable with only literal keys."""
    keys = []
    while node.kind == "index" and node.children[1].kind == "literal":
        keys.append(node.children[1].value)
        node = node.children[0]
    return (node.value, *reversed(keys)) if node.kind == "name" else None


def _format_path(path: tuple[Any, ...]) -> str:
    return "".join(f".{key}" if type(key) is str else f"[{key}]" for key in path[:_MAX_TREE_DEPTH])[1:]


def _count_nodes(root: SyntaxNode) -> int:
    nodes = [root]
    for node in nodes:  # The loop appends to the list.
        nodes += node.children
    return len(nodes)
