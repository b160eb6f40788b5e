import asyncio
import datetime
import enum
import functools
import inspect
import pickle
import random
import subprocess
import sys
import uuid
from collections import OrderedDict, namedtuple
from decimal import Decimal
from zoneinfo import ZoneInfo

import pytest
from django.utils.datastructures import MultiValueDict
from django.utils.safestring import SafeString

import pannier
from pannier.testing import Sidecar
from tests.support.waiting import free_port


@pytest.fixture(scope="module")
def sidecar():
    with Sidecar({"namespaces": {"things": {}}}) as sidecar:
        yield sidecar


@pytest.fixture
def things(sidecar):
    with pannier.Client(sidecar.address, timeout=30) as client:
        things = client.namespace("things", pannier.codecs.JSON)
        things.invalidate(all=True)
        yield things


@pytest.fixture
def away():
    return pannier.Client(f"127.0.0.1:{free_port()}", connect_wait=0).namespace("things")


def test_cached_functions_are_invalidated_by_arguments_tag_or_wholly(things):
    calls = []

    @pannier.cached(things, tags=["user:{user}"])
    def orders(user, page=1):
        calls.append((user, page))
        return [user, page]

    def reloaded():
        calls.clear()
        results = [orders(1), orders(user=1, page=1), orders(1, 2), orders(2)]
        assert results == [[1, 1], [1, 1], [1, 2], [2, 1]]
        return calls

    assert reloaded() == [(1, 1), (1, 2), (2, 1)]
    assert reloaded() == []
    orders.invalidate(1, page=2)
    assert reloaded() == [(1, 2)]
    things.invalidate(tags=["user:1"])
    assert reloaded() == [(1, 1), (1, 2)]
    orders.invalidate_all()
    assert len(reloaded()) == 3


async def test_cached_async_functions(sidecar, things):
    async def name(user):
        return str(uuid.uuid4())

    with pytest.raises(TypeError, match="AsyncClient"):
        pannier.cached(things)(name)
    async with pannier.AsyncClient(sidecar.address, timeout=30) as client:
        name = pannier.cached(client.namespace("things", pannier.codecs.TEXT))(name)
        assert inspect.iscoroutinefunction(name)
        [first] = set(await asyncio.gather(name(1), name(1), name(1)))
        await name.invalidate(1)
        assert await name(1) != first


def test_cached_methods_and_closures_need_telling_apart(things):
    class Shop:
        def __init__(self, name):
            self.name = name

        @pannier.cached(things, key=lambda self, sku: (self.name, sku))
        def label(self, sku):
            return f"{self.name} {sku}"

        @pannier.cached(things)
        def unkeyed(self):
            return self.name

    assert [Shop("a").label(1), Shop("b").label(1)] == ["a 1", "b 1"]
    with pytest.raises(TypeError, match="pass key="):
        Shop("a").unkeyed()

    def multiplier(factor):
        @pannier.cached(things)
        def multiply(number):
            return number * factor

    multiplier(2)
    with pytest.raises(TypeError, match="name="):
        multiplier(3)


def scaled(factor, function):
    return functools.wraps(function)(lambda number: factor * function(number))


def square(number):
    return number * number


def test_functions_that_would_share_a_name_are_refused(away):
    bound = random.Random(1).randrange
    pannier.cached(away)(scaled(2, square))
    for function in (scaled(3, square), bound, scaled(2, bound), functools.partial(square, 2)):
        with pytest.raises(TypeError, match="name="):
            pannier.cached(away)(function)


SCRIPT = """
import enum, pannier
class Size(enum.Enum):
    S = 1
@pannier.cached(pannier.Client().namespace("things"))
def report(size): ...
print(report.key(Size.S))
"""


def test_a_script_has_the_keys_of_its_module(tmp_path):
    (tmp_path / "sales.py").write_text(SCRIPT)
    for arguments in (["sales.py"], ["-m", "sales"], ["-c", "import sales"]):
        key = subprocess.check_output([sys.executable, *arguments], cwd=tmp_path, text=True)
        assert key == "sales.report(sales.Size(1))\n"


def test_a_subclass_hides_nothing_from_the_key(away):
    key = pannier.cached(away, name="f")(lambda value: None).key
    assert key(OrderedDict(a=1, b=2)) != key(OrderedDict(b=2, a=1))
    assert key(SafeString("<b>")) != key("<b>")
    assert key(namedtuple("Point", "x y")(1, 2)) != key((1, 2))
    with pytest.raises(TypeError, match="pass key="):
        key(MultiValueDict({"colour": ["red", "blue"]}))


def test_different_arguments_never_share_a_key(away):
    key, rng = pannier.cached(away, name="f")(lambda *args, **kwargs: None).key, random.Random(2)
    atoms = [None, True, 1, 1.0, "1", b"1", "", ",", '","', "1,1", "None", "x" * 300, "é" * 900]
    atoms += [Decimal(1), datetime.date(1, 1, 1), uuid.UUID(int=1), enum.IntEnum("N", "a").a]

    def draw(depth):
        if not depth or rng.random() < 0.5:
            return rng.choice(atoms)
        items = [draw(depth - 1) for _ in range(rng.randrange(3))]
        return rng.choice([items, tuple(items), dict(zip("ab", items, strict=False))])

    seen = {}
    for _ in range(3000):
        args = [draw(2) for _ in range(rng.randrange(3))]
        assert seen.setdefault(key(*args), repr(args)) == repr(args)
    assert max(len(text.encode()) for text in seen) < 1024
    assert key(a=1, b={2, 3}) == key(a=1, b={3, 2}) != key(b={2, 3}, a=1)


class Labelled(str):
    def __new__(cls, text, label):
        self = super().__new__(cls, text)
        self.label = label
        return self


class Day(datetime.date):
    def __str__(self):
        return "a day"


def test_values_that_look_alike_never_share_a_key(away):
    key = pannier.cached(away, name="f")(lambda value: None).key
    night, paris = datetime.datetime(2020, 10, 25, 2, 30), ZoneInfo("Europe/Paris")
    fixed = datetime.timezone(datetime.timedelta(hours=2), "Europe/Paris")
    values = [
        *({"a": 1, "b": 2}, {"b": 2, "a": 1}, {1: 0}, {1.0: 0}, {True: 0}),
        *(0, 0.0, -0.0, float("nan"), -float("nan"), Decimal("1.0"), Decimal("1.00")),
        *({1}, frozenset({1}), [{1}, frozenset({1})], [frozenset({1}), {1}]),
        *(night, night.replace(fold=1), night.replace(tzinfo=paris), night.replace(tzinfo=fixed)),
        *(Day(2020, 1, 1), Day(2020, 1, 2), Labelled("a", 1), Labelled("a", 2)),
        *("\U0001f600", "\ud83d\ude00", enum.Enum("E", "a").a, enum.Enum("E", "b").b),
        *(namedtuple("Point", "x y")(1, 2), namedtuple("Point", "y x")(1, 2)),
    ]
    for wrap in (lambda value: value, lambda value: {"in": (value,)}):
        assert len({key(wrap(value)) for value in values}) == len(values)


def test_an_invalidation_reaches_every_order_of_a_dict(things):
    calls = []

    @pannier.cached(things)
    def order_by(columns, **more):
        calls.append(1)
        return [*columns, *more]

    for _ in "ab":
        assert order_by({"a": 1, "b": 2}, c=1, d=2) == list("abcd")
        assert order_by({"b": 2, "a": 1}, c=1, d=2) == list("bacd")
        assert order_by({"a": 1, "b": 2}, d=2, c=1) == list("abdc")
        order_by.invalidate({"a": 1, "b": 2}, c=1, d=2)
    assert len(calls) == 6


def test_a_wrappers_own_default_is_not_taken_for_the_functions(things):
    def greet(name, language="en"):
        return language

    @pannier.cached(things)
    @functools.wraps(greet)
    def in_german(name, language="de"):
        return greet(name, language)

    assert [in_german("a"), in_german("a", "en"), in_german("a", language="en")] == [
        "de",
        "en",
        "en",
    ]


def test_namesakes_in_other_processes_have_other_keys(away):
    def elsewhere():
        return pannier.Client().namespace("things")

    def multiplier(factor, **options):
        return pannier.cached(elsewhere(), **options)(scaled(factor, square))

    def branch(is_first):
        if is_first:

            def pick(number):
                return 1
        else:

            def pick(number):
                return 2

        return pannier.cached(elsewhere())(pick)

    def power(exponent):
        return pannier.cached(away, name="power")(functools.partial(pow, exp=exponent))

    for make in (multiplier, functools.partial(multiplier, name="m"), branch, power):
        assert make(0).key(1) == make(0).key(1) != make(1).key(1)


@pytest.mark.parametrize("file", ["job.py", "__main__.py", None])
def test_two_scripts_of_one_name_have_other_keys(tmp_path, file):
    keys = set()
    for folder in (tmp_path / "a", tmp_path / "b"):
        folder.mkdir()
        script = SCRIPT.replace("...", f"return {folder.name!r}")
        (folder / (file or "unused")).write_text(script)
        arguments = [folder / file] if file else ["-c", script]
        keys.add(subprocess.check_output([sys.executable, *arguments]))
    assert len(keys) == 2


def test_other_code_under_a_taken_name_is_refused(away):
    def define(body):
        scope = {"__name__": "shop", "cached": pannier.cached(away)}
        exec(f"@cached\ndef price(sku): return {body}", scope)

    define("sku"), define("sku")  # as when a module is reloaded
    with pytest.raises(TypeError, match="cached twice"):
        define("-sku")
    first, second = random.Random(1), random.Random(2)
    for name, one, other in [("a", square, lambda n: n), ("b", first.random, second.random)]:
        _in_use = pannier.cached(away, name=name)(one)
        with pytest.raises(TypeError, match="cached twice"):
            pannier.cached(away, name=name)(other)
    pannier.cached(away, key=lambda base, exp: base)(square)
    with pytest.raises(TypeError, match="cached twice"):
        pannier.cached(away, key=lambda base, exp: exp)(square)


def test_mistakes_in_templates_are_refused_when_decorated(away):
    with pytest.raises(TypeError, match="key is a template"):
        pannier.cached(away, key=["a", "b"])
    with pytest.raises(TypeError, match="names no parameter"):
        pannier.cached(away, tags=["user:{user}"])(square)


def passing_through(function):
    return functools.wraps(function)(lambda *args: function(*args))


def test_a_method_is_invalidated_through_its_instance_or_its_class(things):
    prices = {"a": 1}

    class Shop:
        rate = 1

        @pannier.cached(things, key=lambda self, sku="b": sku)
        def price(self, sku="b"):
            """In cents."""
            return prices[sku] * self.rate

        @passing_through
        @pannier.cached(things, key=lambda self, sku="b": sku)
        def hidden(self, sku="b"): ...

        @staticmethod
        @pannier.cached(things)
        def tax(sku):
            return prices[sku]

    class Outlet(Shop):
        rate = -1

    shop = Shop()
    for invalidate in (
        lambda: shop.price.invalidate("a"),
        lambda: shop.price.invalidate(sku="a"),
        lambda: shop.price.invalidate(shop, "a"),
        lambda: Shop.price.invalidate(shop, "a"),
        lambda: things.invalidate(shop.price.key("a")),
        shop.price.invalidate_all,
    ):
        assert shop.price("a") == shop.tax("a") == -Outlet().price("a") == prices["a"]
        prices["a"] += 1
        assert shop.price("a") == prices["a"] - 1
        invalidate()
        shop.tax.invalidate("a")
    assert shop.price("a") == prices["a"]
    for method in (Shop.price, shop.hidden):
        with pytest.raises(TypeError, match="pass the Shop first"):
            method.invalidate("a")
    assert shop.price == shop.price != Shop().price
    assert (shop.price.__name__, shop.price.__doc__) == ("price", "In cents.")
    assert list(inspect.signature(shop.price).parameters) == ["sku"]


async def test_an_async_method(sidecar, things):
    async with pannier.AsyncClient(sidecar.address, timeout=30) as client:

        class Shop:
            @pannier.cached(client.namespace("things", pannier.codecs.TEXT), key=lambda _, n: n)
            async def label(self, n):
                return str(uuid.uuid4())

        shop = Shop()
        assert inspect.iscoroutinefunction(shop.label) and inspect.iscoroutinefunction(Shop.label)
        assert await shop.label(1) == (first := await shop.label(1))
        await shop.label.invalidate(1)
        assert await shop.label(1) != first
        assert (
            pickle.loads(pickle.dumps(shop.label.key(1))).call_name == shop.label.key(1).call_name
        )


def test_releases_with_other_tags_keep_apart_and_invalidate_each_other(sidecar, things):
    rows = {7: 0}

    def release(tags):
        namespace = pannier.Client(sidecar.address).namespace("things", pannier.codecs.JSON)
        return pannier.cached(namespace, name="user", tags=tags)(lambda user: rows[user])

    def by_function(prefix):
        return release(lambda user: [f"{prefix}:{user}"])

    releases = [release([]), release(["a:{user}"]), release(["b:{user}"]), *map(by_function, "cd")]
    for function, tag in zip(releases, [None, "a:7", "b:7", "c:7", "d:7"], strict=True):
        assert function(7) == rows[7]
        if tag:
            rows[7] += 1
            things.invalidate(tags=[tag])
            assert function(7) == rows[7]
    for function in releases:
        for invalidate in (function.invalidate, lambda n, f=function: things.invalidate(f.key(n))):
            rows[7] += 1
            invalidate(7)
            assert [each(7) for each in releases] == [rows[7]] * len(releases)
    assert releases[0].key(7) == "user(7)"
