import array
import dataclasses
import datetime
import enum
import random
import traceback
from decimal import Decimal
from typing import Annotated, Any

import pydantic
import pytest
from django.utils.datastructures import MultiValueDict
from google.protobuf import descriptor_pb2, struct_pb2
from pydantic import BaseModel, Field

import pannier
from pannier import codecs

SECRET = "hunter-2"


class Account(BaseModel):
    name: str = Field("", alias="Name")
    password: pydantic.SecretStr | None = None
    note: str = Field("", exclude=True)
    score: float | None = None
    anything: Any = None
    doubled: Annotated[str, pydantic.AfterValidator(lambda text: text * 2)] = ""
    _session: str = ""


class Admin(Account):
    rights: str = SECRET


class Login(BaseModel):
    token: str = Field(exclude=True)


@dataclasses.dataclass(eq=False)
class Point:
    x: int


def with_session():
    account = Account()
    account._session = SECRET
    return account


def nested(depth):
    message = inner = struct_pb2.ListValue()
    for _ in range(depth):
        inner = inner.add_list()
    return message


def cyclic():
    value = [SECRET]
    value.append(value)
    return value


ACCOUNTS = codecs.pydantic(list[Account])
NAME_PART = descriptor_pb2.UninterpretedOption.NamePart
REFUSED = [
    (codecs.JSON, {"rows": [{123: SECRET}]}, "value['rows'][0][123] would lose its key"),
    (codecs.JSON, {"1": SECRET, 1: SECRET}, "value[1] would lose its key"),
    (codecs.JSON, {SECRET: ({None: 1},)}, "value[<str>][0][<NoneType>]"),
    (codecs.JSON, {"a": [SECRET, float("nan")]}, "value['a'][1], of type float"),
    (codecs.JSON, {"a": {SECRET}}, "value['a'], of type set"),
    (codecs.JSON, MultiValueDict({"a": [SECRET, "b"]}), "value['a']"),
    (codecs.JSON, ["\ud83d\ude00"], "value[0]"),
    (codecs.JSON, cyclic(), "value[1][1]"),
    (codecs.TEXT, SECRET + "\ud800", "value[8]"),
    (codecs.TEXT, SECRET.encode(), "of type bytes"),
    (codecs.BYTES, array.array("i", [1]), "from array"),
    (codecs.BYTES, memoryview(array.array("i", [1])), "from memoryview"),
    (ACCOUNTS, [Account(password=SECRET)], "value[0].password"),
    (ACCOUNTS, [Account(), Account(note=SECRET)], "value[1].note"),
    (ACCOUNTS, [Account(score=float("inf"))], "value[0].score"),
    (ACCOUNTS, [Account(anything={"at": Decimal(1)})], "value[0].anything['at']"),
    (ACCOUNTS, [Account(anything=[object()])], "value[0].anything[0], of type object"),
    (ACCOUNTS, [Account(doubled=SECRET)], "value[0].doubled"),
    (ACCOUNTS, [with_session()], "value[0]._session"),
    (ACCOUNTS, [Admin()], "value[0] would turn from Admin into Account"),
    (ACCOUNTS, [{"name": SECRET}], "value[0] would turn from dict into Account"),
    (codecs.pydantic(Login), Login(token=SECRET), "value['token']"),
    (codecs.pydantic(list[int]), [SECRET], "value[0]"),
    (codecs.protobuf(NAME_PART), NAME_PART(name_part=SECRET), "value.is_extension"),
    (codecs.protobuf(struct_pb2.ListValue), nested(200), "nested too deeply"),
]


@pytest.mark.parametrize(("codec", "value", "place"), REFUSED, ids=[row[2] for row in REFUSED])
def test_a_value_that_would_change_is_refused_by_its_place(codec, value, place):
    with pytest.raises(pannier.CodecError) as raised:
        pannier.Client("unix:///nothing").namespace("things", codec).set("a", value)
    assert place in str(raised.value)
    assert SECRET not in "".join(traceback.format_exception(raised.value))


async def test_a_refused_value_is_not_stored(world, connect):
    things = connect(await world.sidecar(namespace={"lease_ttl": 600}), codecs.JSON)
    with pytest.raises(pannier.CodecError):
        await things.get_or_load("a", lambda key: {1: "a"})
    assert await things.get_or_load("a", lambda key: {"1": "a"}) == {"1": "a"}


def test_aliases_and_classes_with_no_equality_go_through():
    account = Account(Name="a", anything={"b": [1]})
    assert ACCOUNTS.decode(ACCOUNTS.encode([account])) == [account]
    points = codecs.pydantic(Point)
    assert points.decode(points.encode(Point(1))).x == 1


PLAIN = [None, True, 0, 2**70, -0.0, 1.5, "", "é", "1"]
ODD = [float("nan"), float("inf"), b"a", Decimal(1), datetime.date.min, "\ud800", frozenset()]
ODD += [enum.IntEnum("N", "a").a, enum.Enum("E", "a").a, pydantic.SecretStr("a")]


def draw(rng, atoms, keys, depth=3):
    if not depth or rng.random() < 0.3:
        return rng.choice(atoms)
    items = [draw(rng, atoms, keys, depth - 1) for _ in range(rng.randrange(4))]
    return rng.choice([items, tuple(items), {rng.choice(keys): item for item in items}])


def listed(value):
    if isinstance(value, dict):
        return {key: listed(item) for key, item in value.items()}
    return list(map(listed, value)) if isinstance(value, list | tuple) else value


@pytest.mark.parametrize("seed", range(5))
def test_json_takes_all_plain_data(seed):
    rng = random.Random(seed)
    for _ in range(300):
        value = draw(rng, PLAIN, "abc")
        assert codecs.JSON.decode(codecs.JSON.encode(value)) == listed(value)


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("codec", [codecs.JSON, ACCOUNTS], ids=["json", "pydantic"])
def test_any_value_comes_back_equal_or_is_refused(codec, seed):
    rng, refused = random.Random(seed), 0
    for _ in range(300):
        value = draw(rng, PLAIN * 4 + ODD, ["a", "b", "c", *PLAIN, (1,)])
        value = [Account(anything=value)] if codec is ACCOUNTS else value
        try:
            data = codec.encode(value)
        except pannier.CodecError:
            refused += 1
        else:
            assert codec.decode(data) == listed(value)
    assert 30 < refused < 270
