"""Expressions and templates: values, error messages, cost limits, and agreement with another CEL implementation."""

import time

import cel
import hypothesis
import pytest
from hypothesis import strategies as st

from skillq.expressions import CostBudget, Expression, ExpressionError, Template

DATA = {"rate": 0.5, "n": 7, "rows": [{"z": 1, "a": "x"}, {"z": 2, "a": "y"}], "text": "${{ 1 + 1 }}", "none": None}


def evaluate_source(source, **variables):
    return Expression(source).evaluate_to_json({"d": DATA} | variables, CostBudget())


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("d.rate * 100", 50.0),
        ("d.n + d.rate", 7.5),
        ("d.n / 2", 3.5),
        ("int(d.n / 2) + 8 / 2", 7),
        ("-7 % 3", -1),
        ("d.n == 7.0 && true != 1", True),
        ("has(d.missing.deeper) || has(d.none.x) || has(d.rows[5])", False),
        ("has(d.rows[1].a) && has(d.none)", True),
        ("d.missing > 1 || true", True),
        ("d.rows.filter(r, r.z > 1).map(r, r.a.upperAscii()).join(', ')", "Y"),
        ("d.rows.map(r, r.z > 1, r.z * 2)", [4]),
        ("d.rows.exists_one(r, r.z > 0)", False),
        ("double('1234.50') > 1000 ? 'big' : 'small'", "big"),
        (r"'a-1'.matches(r'^\w-\d$') && 'é' == '\u00e9'", True),
        ("timestamp('2030-01-31') + duration('36h')", "2030-02-01T12:00:00Z"),
        ("timestamp('2030-01-31T23:30:00Z').getDate('Europe/Paris')", 1),
        ("steps.read-file.n - 1 // a comment", 1),
        ("{'b': [1], 'a': null}", {"b": [1], "a": None}),
    ],
)
def test_expression_over_json_gives_the_expected_value_and_type(source, expected):
    actual = evaluate_source(source, steps={"read-file": {"n": 2}})
    assert actual == expected
    assert type(actual) is type(expected)


def test_filter_preserves_the_key_order_of_maps():
    assert [list(row) for row in evaluate_source("d.rows.filter(r, true)")] == [["z", "a"]] * 2


@pytest.mark.parametrize(
    ("source", "expected_message"),
    [
        ("d.rat", '`d.rat`: d has no "rat". It has rate, n, rows, text, none.'),
        ("d.rows[2]", "d.rows has 2 items"),
        ("d.none.x", "d.none is null"),
        ("'1' + 1", "Convert one with double() or string()"),
        ("1 / 0", "divides by zero"),
        ("1 +", "ends too early"),
        ("a and b", "Write &&"),
        ("a = 1", "Write =="),
        ("len(d.rows)", "Try size()"),
        ("1 ? 2 : 3", "expected true or false"),
        ("double('nan')", "too large"),
        ("'x'.matches('(')", "is not a pattern"),
        ("d.__class__", 'has no "__class__"'),
        ("(" * 2100 + "1" + ")" * 2100, "longer than"),
        ("!" * 3000 + "true", "nested too deeply"),
    ],
    ids=lambda text: text[:20],
)
def test_error_message_names_the_expression_and_the_cause(source, expected_message):
    with pytest.raises(ExpressionError) as error:
        evaluate_source(source)
    assert expected_message in str(error.value)
    assert source[:50] in str(error.value)


@pytest.mark.parametrize(
    "source",
    [
        "many.map(a, many.map(b, many.map(c, 1)))",
        "many.all(a, many.exists(b, d.missing)) || true",
        "[1]" + ".map(x, [x, x])" * 60,
        "['ab']" + ".map(x, x + x)" * 60,
        "[2]" + ".map(x, x * x)" * 60,
        "many.map(a, long.replace('a', long))",
        "many.map(a, long)",
    ],
    ids=range(7),
)
def test_expensive_expression_fails_at_the_cost_limit(source, monkeypatch):
    monkeypatch.setattr("skillq.expressions.functions.MAX_COST", 200_000)
    with pytest.raises(ExpressionError, match=r"operations|too large"):
        evaluate_source(source, many=list(range(3000)), long="a" * 100_000)


def test_matches_finishes_on_a_pattern_with_exponential_backtracking():
    start_time = time.monotonic()
    assert evaluate_source("text.matches('^(a+)+$')", text="a" * 100 + "!") is False
    assert time.monotonic() - start_time < 30


def test_templates_keep_types_and_never_evaluate_data():
    template_value = {
        "a": "${{ d.rows }}",
        "b": ["n=${{ d.n }}, ${{ d.none }} ${{ {'k': {'j': '}}'}}.k.j }}"],
        "c": "${{ d.text }}!",
    }
    assert Template(template_value).render_value({"d": DATA}) == {
        "a": DATA["rows"],
        "b": ["n=7, null }}"],
        "c": "${{ 1 + 1 }}!",
    }
    assert Template("${{ '${{' }} x }}").render_value({}) == "${{ x }}"
    assert "never closed" in str(Template(["${{ d.n }"]).errors[0][1])


def build_format_strategy(pattern, *parts):
    return st.tuples(*parts).map(lambda values: pattern.format(*values))


NUMBERS = st.deferred(
    lambda: (
        st.sampled_from(["0", "1", "2", "13", "n", "m.k", "m['k']", "l[1]"])
        | build_format_strategy("{} {} {}", NUMBERS, st.sampled_from("+-*"), NUMBERS)
        | build_format_strategy("({}) % 5", NUMBERS)
        | build_format_strategy("-({})", NUMBERS)
        | build_format_strategy("size({})", LISTS | STRINGS)
        | build_format_strategy("({} ? {} : {})", BOOLEANS, NUMBERS, NUMBERS)
    )
)
STRINGS = st.deferred(
    lambda: (
        st.sampled_from(["''", '"ab"', r"'a\n'", "s"])
        | build_format_strategy("({} + {})", STRINGS, STRINGS)
        | build_format_strategy("string({})", NUMBERS)
    )
)
LISTS = st.deferred(
    lambda: (
        st.sampled_from(["l", "[]"])
        | build_format_strategy("[{}, {}]", NUMBERS, NUMBERS)
        | build_format_strategy("({} + {})", LISTS, LISTS)
        | build_format_strategy("{}.map(n, {})", LISTS, NUMBERS)
        | build_format_strategy("{}.filter(n, {})", LISTS, BOOLEANS)
    )
)
BOOLEANS = st.deferred(
    lambda: (
        st.sampled_from(["true", "false", "has(m.k)", "has(m.x)", "'k' in m"])
        | build_format_strategy("({} {} {})", NUMBERS, st.sampled_from(["<", "<=", "==", "!=", ">"]), NUMBERS)
        | build_format_strategy("{} {} {}", BOOLEANS, st.sampled_from(["&&", "||"]), BOOLEANS)
        | build_format_strategy("!({})", BOOLEANS)
        | build_format_strategy("({} in {})", NUMBERS, LISTS)
        | build_format_strategy("{}.{}({})", STRINGS, st.sampled_from(["contains", "startsWith", "endsWith"]), STRINGS)
        | build_format_strategy("{}.{}(n, {})", LISTS, st.sampled_from(["all", "exists", "exists_one"]), BOOLEANS)
    )
)


@hypothesis.settings(max_examples=300, suppress_health_check=list(hypothesis.HealthCheck))
@hypothesis.given(NUMBERS | STRINGS | LISTS | BOOLEANS)
def test_random_expression_agrees_with_another_cel_implementation(source):
    variables = {"n": 3, "s": "abc", "l": [4, -5, 6], "m": {"k": 9}}
    assert evaluate_source(source, **variables) == cel.evaluate(source, variables)


@hypothesis.settings(max_examples=300)
@hypothesis.given(
    st.lists(st.sampled_from([*"()[]{}.,?:!-+*/%<'\"\\ 1d", "in", "&&", "has", "map", "rows", "1e999", "int"]))
)
def test_arbitrary_text_gives_a_json_value_or_an_expression_error(tokens):
    try:
        assert type(evaluate_source("".join(tokens))) in (bool, int, float, str, list, dict, type(None))
    except ExpressionError as error:
        assert error.source == "".join(tokens).strip()
