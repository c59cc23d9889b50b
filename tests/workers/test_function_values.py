"""A function sees what a direct call would give it, and every value is exact or is rejected."""

import datetime
import decimal
import json
import uuid
import zoneinfo
from pathlib import Path

import msgspec
import numpy
import pandas
import pydantic
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

import skillq
from skillq.runtime.encoding import encode
from tests import typed_functions as typed
from tests.harness import Cluster

PARIS = zoneinfo.ZoneInfo("Europe/Paris")
TEXT = st.text(max_size=6)
PATCHES = st.fixed_dictionaries(
    {}, optional={"name": st.none() | TEXT, "age": st.integers(), "id": st.uuids(), "notes": st.lists(TEXT, max_size=2)}
).map(typed.Patch.model_validate)
RECORDS = st.fixed_dictionaries(
    {
        "password": TEXT,
        "key": st.binary(max_size=4),
        "content": st.binary(max_size=4) | st.just(b"text"),
        "created": st.datetimes(timezones=st.sampled_from([None, datetime.UTC])),
        "opens": st.times(),
        "duration": st.timedeltas(datetime.timedelta(-9999), datetime.timedelta(9999)),
        "amount": st.decimals(-(10**30), 10**30, places=5),
        "color": st.sampled_from(typed.Color),
        "pair": st.tuples(st.integers(), TEXT),
        "numbers": st.sets(st.integers(), max_size=3),
        "by_id": st.dictionaries(st.uuids(), PATCHES, max_size=2),
        "address": st.ip_addresses(v=4),
        "point": st.builds(typed.Point, st.integers(), TEXT.map(pydantic.SecretStr), st.frozensets(TEXT, max_size=2)),
        "pets": st.lists(st.sampled_from([typed.Cat(), typed.Dog(), typed.Dog(lives=1)]), max_size=2),
    },
    optional={"userName": TEXT, "internal": st.integers()},
).map(typed.Record.model_validate)


@pytest.fixture(scope="module")
def typed_cluster(tmp_path_factory, redis_server):
    with Cluster(tmp_path_factory.mktemp("values"), redis_server) as cluster:
        cluster.write_config(functions=Path(typed.__file__))
        cluster.start_worker()
        yield cluster


@pytest.fixture(scope="module", params=["redis", "http"])
def client(request, typed_cluster):
    if request.param == "redis":
        yield typed_cluster.client
    else:
        with skillq.Client(typed_cluster.start_server(), token=typed_cluster.create_token()) as client:
            yield client


def assert_same_as_direct_call(client, **arguments):
    result = client.run("observe_arguments", arguments)
    assert result.error is None
    assert result.data == typed.observe_arguments(**arguments)


@settings(max_examples=40, phases=[Phase.generate])
@given(record=RECORDS, patch=PATCHES)
def test_model_arrives_as_in_a_direct_call(client, record, patch):
    assert_same_as_direct_call(client, record=record, patch=patch)


def test_custom_serializers_and_validators_do_not_change_a_model(client):
    custom = typed.Custom(encoded="/wA=", parsed="[1]", rounded=1.25, url="https://a.example/x|y", patch=typed.Patch())
    assert_same_as_direct_call(client, custom=custom)


def test_member_of_a_union_keeps_its_class(client):
    ledger = typed.Ledger(entries=[typed.Refund(cents=1), typed.Charge(cents=2)])
    assert_same_as_direct_call(client, entry=typed.Refund(cents=3), ledger=ledger, amount=decimal.Decimal("1.10"))


def test_mutated_default_arrives_and_stays_unset(client):
    patch = typed.Patch()
    patch.notes.append("added")
    assert_same_as_direct_call(client, patch=patch)


@pytest.mark.parametrize("content", [b"text", b"\xff\x00"])
def test_bytes_and_sets_arrive_where_the_signature_names_them(client, content):
    assert_same_as_direct_call(client, content=content, numbers={1, 2})


def test_nested_call_keeps_unset_fields(client):
    patch = typed.Patch(name="a")
    assert client.run("forward_patch", {"patch": patch}).data == typed.observe_arguments(patch=patch)


def test_untyped_receiver_gets_every_field_and_no_marker(typed_cluster):
    name = typed_cluster.add_skill("echo.directory")
    expected = {"kind": "cat", "lives": 9}
    assert typed_cluster.client.run(name, {"pet": typed.Cat()}).data == {"pet": expected}
    assert typed_cluster.client.run("observe_arguments", {"anything": typed.Cat()}).data == typed.observe_arguments(
        anything=expected
    )


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        ({"price": typed.Price(cents=5)}, "price.cents: changes when it is validated again"),
        ({"weight": typed.Weight(5)}, "weight.grams: changes when it is validated again"),
        ({"anything": b"text"}, "anything: a value of type bytes"),
        ({"anything": [{1}]}, "anything[0]: a value of type set"),
        ({"anything": {1: "a", "1": "b"}}, 'the key "1"'),
        ({"amount": 12345678901234567.89}, "as a string"),
        ({"count": 12345678901234567.0}, "as a string"),
    ],
)
def test_value_that_cannot_arrive_unchanged_is_rejected(client, arguments, reason):
    error = client.run("observe_arguments", arguments).error
    assert error.code == "INVALID_INPUT"
    assert reason in error.message


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ('{"count": 1e23}', {"count": 10**23}),
        ('{"count": "1e23"}', {"count": 10**23}),
        ('{"count": 9007199254740993.0}', {"count": 2**53 + 1}),
        ('{"count": 1.00000000000000001}', None),
        ('{"count": 1e-400}', None),
        ('{"amount": 0.25}', {"amount": decimal.Decimal("0.25")}),
        ('{"amount": 12345678901234567.89}', None),
        ('{"amounts": [1, 0.1000000000000000000001]}', None),
        ('{"amounts": "[0.1000000000000000000001]"}', None),
        ('{"ratio": 0.10000000000000001}', {"ratio": 0.1}),
    ],
)
def test_json_number_is_exact_or_rejected(client, text, expected):
    result = client.run("observe_arguments", msgspec.Raw(text.encode()))
    if expected is None:
        assert result.error.code == "INVALID_INPUT"
    else:
        assert result.data == typed.observe_arguments(**expected)


@pytest.mark.parametrize(
    "arguments",
    [
        {"start": datetime.datetime(2027, 10, 31, 2, 30, tzinfo=PARIS)},
        {"start": datetime.datetime(2027, 10, 31, 2, 30, tzinfo=PARIS, fold=1)},
        {"start": datetime.datetime(2027, 3, 28, 2, 30, tzinfo=PARIS)},
        {"text_or_decimal": decimal.Decimal("1.10"), "decimal_or_text": "1.10"},
        {"decimal_or_text": "1.10"},
        {"decimal_or_text": decimal.Decimal("1.10")},
        {"float_or_decimal": decimal.Decimal("1.10"), "anything": (1,)},
        {"date_or_text": ["2020-01-01"]},
        {"date_or_text": ["2020-01-01", datetime.date(2020, 1, 1)]},
        {"color_or_text": "red"},
        {"color_or_text": typed.Color.RED},
        {"text_or_bytes": b"text", "list_or_tuple": (1, 2)},
        {"anything": [decimal.Decimal("1.5"), (datetime.date(2020, 1, 1), (1, 2)), {"a/~b": uuid.UUID(int=1)}]},
        {"anything": [datetime.time(1, 2), datetime.timedelta(-400, 1, 1), Path("/a")]},
        {"mapping": {1: "a", None: (1,), "2": {datetime.date(2020, 1, 1): 2.5}}},
        {"names_by_number": {1: "a"}},
        {"envelope": typed.Envelope(metadata={"a": decimal.Decimal("1.5"), "b": {1}, "c": b"c"}, extra=(1, 2))},
        {"counter": typed.Counter()},
    ],
)
def test_value_with_ambiguous_json_form_arrives_as_in_direct_call(client, arguments):
    result = client.run("observe_ambiguous", arguments)
    assert result.error is None
    assert result.data == typed.observe_ambiguous(**arguments)


def build_counter(count):
    counter = typed.Counter()
    counter._count = count
    return counter


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        ({"counter": build_counter(7)}, "_count"),
        ({"anything": typed.Color.RED}, "anything: a value of type Color"),
        ({"anything": pydantic.SecretStr("hidden")}, "anything: a value of type SecretStr"),
        ({"mapping": {"a": [numpy.zeros(2)]}}, "mapping.a[0]: a value of type ndarray"),
        ({"mapping": {typed.Color.RED: 1}}, "this key would arrive as a string"),
        ({"numbers_by_name": {1: 1}}, "valid string"),
        ({"url_or_text": pydantic.AnyUrl("https://a.example/")}, "url_or_text: a value of type"),
        ({"start": pandas.Timestamp("2030-01-02 03:04:05.000000006")}, "nanoseconds"),
        ({"duration": pandas.Timedelta(1)}, "nanoseconds"),
        ({"opens": datetime.time(9, tzinfo=PARIS)}, "time zone"),
        ({"anything": "a", "$skillq:types": ["Decimal /anything"]}, "cannot be restored"),
        ({"anything": "a", "$skillq:types": 1}, "must be a list of tags"),
    ],
)
def test_value_whose_type_cannot_be_restored_is_rejected(client, arguments, reason):
    error = client.run("observe_ambiguous", arguments).error
    assert error.code == "INVALID_INPUT"
    assert reason in error.message


@pytest.mark.parametrize("amount", [decimal.Decimal("1.10"), datetime.date(2020, 1, 1), (1, 2)])
def test_value_keeps_its_type_for_function_without_text_union(client, amount):
    assert_same_as_direct_call(client, anything=amount)


def test_value_is_converted_to_the_single_type_that_the_signature_declares(client):
    result = client.run("observe_ambiguous", {"text": uuid.UUID(int=1)})
    assert result.data == typed.observe_ambiguous(text=str(uuid.UUID(int=1)))


def test_sandboxed_skill_gets_plain_json_without_type_tags(typed_cluster):
    name = typed_cluster.add_skill("echo.tags")
    result = typed_cluster.client.run(name, {"values": {1: (decimal.Decimal("1.5"), typed.Color.RED)}})
    assert result.data == {"values": {"1": ["1.5", "red"]}}


def test_command_line_does_not_round_a_number(typed_cluster):
    completed = typed_cluster.run_cli("run", "observe_arguments", "--input", '{"count": 9007199254740993.0}')
    assert "int 9007199254740993" in completed.stdout


def test_link_that_cannot_be_returned_is_reported(client):
    assert '"link" was not returned' in client.run("make_link").stderr


def test_declared_result_is_returned_exactly(client):
    assert client.run("create_session").data == {"token": "session-token"}
    assert client.run("get_local_time").data == "2030-01-02T03:04:00"


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (numpy.datetime64("2030-01-02T03:04:05.000000006"), "2030-01-02T03:04:05.000000006"),
        (numpy.array([["2030-01-02", "NaT"]], "datetime64[ns]"), [["2030-01-02T00:00:00.000000000", None]]),
        (numpy.datetime64("2030-01-02"), "2030-01-02"),
        (pandas.NaT, None),
        ({1: "a", 2.5: "b", None: "c", "x1": '"1":'}, {"1": "a", "2.5": "b", "null": "c", "x1": '"1":'}),
    ],
)
def test_result_is_encoded_exactly(value, expected):
    assert json.loads(encode(value)) == expected


@pytest.mark.parametrize(
    "value",
    [
        {1: "a", "1": "b"},
        [{"a": {"true": 1, True: 2}}],
        {None: 1, "null": 2},
        {-1.5e-07: 1, "-1.5e-07": 2},
        typed.Ledger(entries=[], metadata={1: "a", "1": "b"}),
        typed.Ledger(entries=[], metadata=[float("inf")]),
        typed.Session(token="session-token"),
        typed.Event(start=pandas.Timestamp("2030-01-02 03:04:05.000000006")),
        numpy.timedelta64(5, "ns"),
        numpy.zeros(1, [("at", "datetime64[ns]")]),
    ],
)
def test_result_that_json_would_change_is_rejected(value):
    with pytest.raises(ValueError, match=r"key|not JSON"):
        encode(value)
