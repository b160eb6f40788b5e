"""Never run: mypy and pyright check it."""

from dataclasses import dataclass
from datetime import timedelta
from typing import Any, assert_type

import pannier
from pannier import Record


@dataclass
class Page:
    title: str


pages = pannier.Client().namespace("pages", pannier.codecs.JSON)
async_pages = pannier.AsyncClient().namespace("pages", pannier.codecs.JSON)


@pannier.cached(pages, key="page/{id}", ttl=timedelta(minutes=5))
def recorded(id: int) -> Record[Page]:
    return Record(Page("tea"), ["menu"], timedelta(seconds=5))


@pannier.cached(pages)
def recorded_or_none(id: int) -> Record[Page] | None: ...


@pannier.cached(pages)
def recorded_absence(id: int) -> Record[Page | None]:
    return Record(None, ["menu"])


@pannier.cached(pages)
def either(id: int) -> Record[Page] | Page:
    return Page("tea")


@pannier.cached(pages)
def recorded_json(id: int) -> Record[dict[str, Any]]:
    return Record({})


@pannier.cached(pages)
def json(id: int) -> dict[str, Any]:
    return {}


@pannier.cached(pages)
def plain(id: int) -> Page | None: ...


@pannier.cached(pages)
def pair(id: int) -> tuple[Page, int]:
    return Page("tea"), id


@pannier.cached(pages)
def anything(id: int) -> Any: ...


@pannier.cached(async_pages)
async def awaited(id: int) -> Record[Page]:
    return Record(Page("tea"))


@pannier.cached(async_pages)
async def awaited_or_none(id: int) -> Record[list[Page]] | None: ...


@pannier.cached(async_pages)
async def awaited_plain(id: int) -> Page:
    return Page("tea")


class Shop:
    @pannier.cached(pages, key="shop/{id}")
    def page(self, id: int) -> Record[Page]:
        return Record(Page("tea"))


async def use() -> None:
    assert_type(recorded(1), Page)
    assert_type(recorded.key(1), str)
    assert_type(recorded.invalidate(1), pannier.Receipt)
    assert_type(recorded_or_none(1), Page | None)
    assert_type(recorded_absence(1), Page | None)
    assert_type(either(1), Page)
    assert_type(recorded_json(1), dict[str, Any])
    assert_type(json(1), dict[str, Any])
    assert_type(plain(1), Page | None)
    assert_type(pair(1), tuple[Page, int])
    assert_type(anything(1), Any)
    assert_type(Shop().page(1), Page)
    assert_type(await awaited(1), Page)
    assert_type(await awaited.invalidate(1), pannier.Receipt)
    assert_type(await awaited_or_none(1), list[Page] | None)
    assert_type(await awaited_plain(1), Page)


async def use_a_codec(codec: pannier.Codec[Page]) -> None:
    typed = pannier.Client().namespace("pages", codec)
    assert_type(typed.get_or_load("a", lambda _: Record(Page("tea"))), Page | None)
    assert_type(typed.get_many(["a"]), dict[str, Page])
    async_typed = pannier.AsyncClient().namespace("pages", codec)
    assert_type(await async_typed.read("a"), pannier.Reply[Page])
