"""An expression gives the value that CEL specifies, or an error."""

from datetime import UTC, datetime

import pytest

from skillq.expressions import CostBudget, Expression, ExpressionError

VARIABLES = {"now": datetime(2030, 3, 1, 23, 30, 5, 250_000, UTC), "id": 2**64 - 1, "long": "a" * 100_000}


def evaluate_source(source):
    return Expression(source).evaluate_to_json(VARIABLES, CostBudget())


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("string(2.5 * 2.0) + ' ' + string(0.25) + ' ' + string(-0.0)", "5 0.25 0"),
        ("9223372036854775806 + 1", 2**63 - 1),
        ("-9223372036854775808", -(2**63)),
        ("id - 1u", 2**64 - 2),
        ("uint('12') + dyn(1)", 13),
        ("9007199254740993 > 9007199254740992.0", False),
        ("9007199254740993 > 9007199254740992", True),
        ("bool('1') && !bool('F')", True),
        ("int('42\\n')", 42),
        ("type('a') == string && type(1.5) == double && type(null) == null_type && type(type(1)) == type", True),
        ("type(now) == google.protobuf.Timestamp", True),
        ("type(1) == 'number' && type([]) in ['list', 'map'] && {'null': true}[type(null)]", True),
        ("'a ' + type({})", "a map"),
        ("type(true)", "bool"),
        ("[1].map(list, list + 1)", [2]),
        ("{'content-type': 1}.`content-type`", 1),
        ("r'''a'\\n''' + '\\X41'", "a'\\nA"),
        ("'año 年'.charAt(4) + 'año'.charAt(3)", "年"),
        ("['a-b-c'.indexOf('-'), 'a-b-c'.indexOf('-', 2), 'a'.indexOf('x')]", [1, 3, -1]),
        ("['a--b--c'.lastIndexOf('--'), 'a--b--c'.lastIndexOf('--', 3), 'a--b--c'.lastIndexOf('--', 4)]", [4, 1, 4]),
        ("'report'.substring(0.5 * 4, 6)", "port"),
        ("'a,b,c'.split(',', 2)", ["a", "b,c"]),
        (
            "['abc'.split(''), 'abc'.split('', 2), 'abc'.split(',', 0), ''.split(',')]",
            [[*"abc"], ["a", "bc"], [], [""]],
        ),
        ("'aaa'.replace('a', 'b', 2)", "bba"),
        ("'\\u3000a\\x1f '.trim()", "a\x1f"),
        ("'año'.reverse()", "oña"),
        ("strings.quote('a\"\\n')", '"a\\"\\n"'),
        ("'%s: %d, %.2f%%, %x, %b, %.1e'.format(['n', 6 / 2, 12.345, 255, 5, 1250])", "n: 3, 12.35%, ff, 101, 1.2e+03"),
        ("'%s'.format([{'b': [1.0, null], 'a': true}])", "{a: true, b: [1, null]}"),
        (r"'٣'.matches(r'\d') || 'é'.matches(r'[\w-]') || '\u00a0'.matches(r'\s')", False),
        (r"'éa'.matches(r'\ba\b') && 'é'.matches(r'^\W$') && '\\d'.matches(r'^\\d$') && 'é'.matches(r'\pL')", True),
        ("[now.getHours('+02:00'), now.getMinutes('-09:45'), now.getDate('Asia/Tokyo')]", [1, 45, 2]),
        ("[now.getDayOfMonth(), now.getDayOfYear(), now.getMilliseconds()]", [0, 59, 250]),
        ("now", "2030-03-01T23:30:05.25Z"),
        ("timestamp('2030-01-01T01:00:00.123456789+01:00') + duration('1ns')", "2030-01-01T00:00:00.12345679Z"),
        ("timestamp('2030-01-01T00:00:00.000000002Z') > timestamp('2030-01-01T00:00:00.000000001Z')", True),
        ("int(timestamp('1969-12-31T23:59:59.5Z'))", -1),
        ("[duration('-90m').getHours(), duration('1.5s').getMilliseconds()]", [-1, 500]),
        ("duration('.5h') - duration('+1µs') + duration('0')", "1799.999999s"),
    ],
)
def test_expression_gives_the_specified_value(source, expected):
    actual = evaluate_source(source)
    assert actual == expected
    assert type(actual) is type(expected)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("9223372036854775807 + 1", "64-bit"),
        ("4611686018427387904 * -3", "64-bit"),
        ("id + 1", "64-bit"),
        ("int(id)", "64-bit"),
        ("int(1e19)", "64-bit"),
        ("1u - 2u", "uint cannot use -1"),
        ("int('1_000')", "int cannot use '1_000'"),
        ("double('٣')", "double cannot use"),
        ("bool('tRUE')", "bool cannot use"),
        ("'abc'.substring(1, 4)", "index 4 is out of range for a string of size 3"),
        ("'abc'.substring(2, 1)", "before its start"),
        ("'abc'.charAt(0.5)", "expected an integer"),
        ("'abc'.indexOf('a', -1)", "out of range"),
        ("'%d %d'.format([1])", "no argument for '%d'"),
        ("'%x'.format([0.5])", "expected an integer"),
        ("'%f'.format(['a'])", "cannot apply '%f' to a"),
        ("'%.999999f'.format([1])", "must not exceed 100"),
        ("'\\ud800'", "surrogate"),
        ("now.getHours('Paris')", "'Paris' is not a time zone"),
        ("timestamp('9999-12-31T23:59:59Z') + duration('1s')", "years 1 to 9999"),
        ("duration('87660000h') + duration('1h')", "10,000 years"),
        ("long.lastIndexOf(long.substring(50000) + 'b')", "operations"),
        ("'%s'.format([[long]" + ".map(x, [x, x])" * 60 + "])", "operations"),
    ],
    ids=lambda text: text[:30],
)
def test_expression_without_a_specified_value_fails(source, message):
    with pytest.raises(ExpressionError) as error:
        evaluate_source(source)
    assert message in error.value.args[0]
