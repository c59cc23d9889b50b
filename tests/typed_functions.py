"""Functions with rich parameter types, for tests/workers/test_function_values.py."""

import dataclasses
import datetime
import decimal
import enum
import ipaddress
import os
import uuid
from typing import Annotated, Any, Literal

import pydantic
from pydantic import BaseModel, Field

import skillq


class Color(enum.Enum):
    RED = "red"
    BLUE = 2


class Cat(BaseModel):
    kind: Literal["cat"] = "cat"
    lives: int = 9


class Dog(BaseModel):
    kind: Literal["dog"] = "dog"
    lives: int = 1


@dataclasses.dataclass
class Point:
    x: int
    token: pydantic.SecretStr
    tags: frozenset[str] = frozenset()


class Patch(BaseModel):
    model_config = pydantic.ConfigDict(extra="forbid")
    name: str | None = None
    age: int = None
    id: uuid.UUID = Field(default_factory=uuid.uuid4)
    notes: list[str] = Field(default_factory=list)

    @pydantic.computed_field
    @property
    def label(self) -> str:
        return f"{self.name}!"


class Record(BaseModel):
    password: pydantic.SecretStr
    key: pydantic.SecretBytes
    content: bytes
    created: datetime.datetime
    opens: datetime.time
    duration: datetime.timedelta
    amount: decimal.Decimal
    color: Color
    pair: tuple[int, str]
    numbers: set[int]
    by_id: dict[uuid.UUID, Patch]
    address: ipaddress.IPv4Address
    point: Point
    pets: list[Annotated[Cat | Dog, Field(discriminator="kind")]]
    user_name: str = Field("", validation_alias="userName", serialization_alias="user")
    internal: int = Field(0, exclude=True)


class Custom(BaseModel):
    encoded: pydantic.Base64Bytes
    parsed: pydantic.Json[list[int]]
    rounded: Annotated[float, pydantic.PlainSerializer(round)]
    url: pydantic.AnyUrl
    patch: Patch


class Price(BaseModel):
    cents: Annotated[int, pydantic.AfterValidator(lambda dollars: dollars * 100)]


@dataclasses.dataclass
class Weight:
    grams: int

    def __post_init__(self):
        self.grams *= 1000


class Charge(BaseModel):
    cents: int
    note: str = ""


class Refund(Charge):
    pass


class Ledger(BaseModel):
    entries: list[Charge | Refund]
    metadata: Any = None


class Session(BaseModel):
    token: pydantic.SecretStr


class Envelope(BaseModel):
    model_config = pydantic.ConfigDict(extra="allow")
    metadata: dict[str, Any] = {}


class Counter(BaseModel):
    _count: int = 0


class Event(BaseModel):
    start: datetime.datetime


def describe_value(value):
    """Return everything that a function can observe_arguments about `value`, as text."""
    if isinstance(value, BaseModel):
        return f"{type(value).__name__}({describe_value(vars(value) | (value.model_extra or {}))}, set={sorted(value.model_fields_set)})"
    if dataclasses.is_dataclass(value):
        return describe_value(vars(value))
    if isinstance(value, pydantic.SecretStr | pydantic.SecretBytes):
        return f"secret {value.get_secret_value()!r}"
    if isinstance(value, dict):
        return f"dict({describe_value(list(value.items()))})"
    if isinstance(value, list | tuple | set | frozenset):
        items = [describe_value(item) for item in value]
        return f"{type(value).__name__}({', '.join(items if isinstance(value, list | tuple) else sorted(items))})"
    if isinstance(value, datetime.datetime):
        return f"datetime {value}, 200 days later {value + datetime.timedelta(days=200) if value.tzinfo else None}"
    return f"{type(value).__name__} {value}"


@skillq.skill
def observe_arguments(
    record: Record = None,
    patch: Patch | None = None,
    custom: Custom = None,
    price: Price = None,
    weight: Weight = None,
    entry: Charge | Refund = None,
    ledger: Ledger = None,
    content: bytes = b"",
    numbers: set[int] = frozenset(),
    amount: decimal.Decimal = 0,
    amounts: list[decimal.Decimal] = (),
    count: int = 0,
    ratio: float = 0,
    anything: Any = None,
) -> str:
    return describe_value(locals())


@skillq.skill
def observe_ambiguous(
    anything: Any = None,
    mapping: dict | None = None,
    names_by_number: dict[int, str] | None = None,
    numbers_by_name: dict[str, int] | None = None,
    envelope: Envelope = None,
    counter: Counter = None,
    start: datetime.datetime | None = None,
    opens: datetime.time | None = None,
    duration: datetime.timedelta | None = None,
    text: str = "",
    text_or_decimal: str | decimal.Decimal = "",
    decimal_or_text: decimal.Decimal | str = "",
    float_or_decimal: float | decimal.Decimal = 0,
    date_or_text: list[datetime.date | str] = (),
    color_or_text: Color | str = "",
    url_or_text: pydantic.AnyUrl | str = "",
    text_or_bytes: str | bytes = "",
    list_or_tuple: list[int] | tuple[int, ...] = (),
) -> str:
    return describe_value(locals())


@skillq.skill(calls=["observe_arguments"])
def forward_patch(patch: Patch) -> str:
    return skillq.call("observe_arguments", {"patch": patch})


@skillq.skill
def make_link() -> None:
    os.symlink("missing", f"{skillq.current_job().workdir}/link")


@skillq.skill
def create_session() -> Session:
    return Session(token="session-token")


@skillq.skill
def get_local_time() -> datetime.datetime:
    return datetime.datetime(2030, 1, 2, 3, 4)
