import gc

import pytest

from pannier_sidecar.cache.l1 import L1
from pannier_sidecar.cache.l1 import table as table_module
from pannier_sidecar.cache.model import ANY_TAG
from tests.l1.support import MIB, put, read, sweep_all


def fill(table, count, reply=b"value", **times):
    for number in range(count):
        put(table, f"key{number}", reply, **times)


@pytest.mark.parametrize("earlier_hits", [0, 40])
def test_a_hit_ends_when_the_entry_says(earlier_hits):
    table = L1(MIB).table()
    put(table, "key", b"one", serve_until=5)
    for _ in range(earlier_hits):
        table.hit("key", 0)
    assert (table.hit("key", 4.9), table.hit("key", 5)) == (b"one", None)
    table.confirm("key", 2)
    assert (table.hit("key", 1), table.hit("key", 3)) == (b"one", None)
    assert table.hits == earlier_hits + 2


@pytest.mark.parametrize("earlier_hits", [0, 40])
@pytest.mark.parametrize("tags", [("t",), ("a", "t"), ("a", "b", "c", "d", "t"), (ANY_TAG,)])
def test_a_tags_invalidation_has_its_entries_checked_once_and_no_untagged_one(earlier_hits, tags):
    checked, dead = [], set()
    table = L1(MIB).table(lambda entry: checked.append(entry.reply) or entry.reply in dead)
    put(table, "tagged", b"tagged", tags=tags)
    put(table, "plain", b"plain")

    def hits():
        return [table.hit(key, 0) for key in ("tagged", "plain")]

    for _ in range(earlier_hits):
        hits()
    table.revalidate(["t"])
    assert (hits(), hits(), checked) == ([b"tagged", b"plain"], [b"tagged", b"plain"], [b"tagged"])
    dead.add(b"tagged")
    table.revalidate(["t"])
    assert hits() == [None, b"plain"]


def test_a_large_hot_reply_is_not_copied_for_each_hit_and_still_follows_puts():
    table = L1(256 * MIB).table()
    put(table, "key", b"a" * MIB)
    for _ in range(40):
        table.hit("key", 0)
    assert table.hit("key", 0) is table.hit("key", 0)
    put(table, "key", b"b" * MIB)
    assert table.hit("key", 0) == b"b" * MIB


@pytest.mark.uncompiled
def test_keys_with_one_hash_never_get_each_others_values(monkeypatch):
    monkeypatch.setattr(table_module, "hash", lambda key: 7, raising=False)
    table = L1(MIB).table()
    put(table, "a", b"of a")
    assert (table.hit("b", 0), table.peek("b"), table.drop("b")) == (None, None, False)
    put(table, "b", b"of b")
    assert (table.hit("a", 0), table.hit("b", 0)) == (None, b"of b")


def test_a_value_just_put_is_a_hit_in_a_full_l1_of_popular_entries():
    l1 = L1(4 * MIB)
    table = l1.table()
    for _ in range(3):
        for number in range(9000):
            read(table, f"key{number}", bytes(200))
    for number in range(6):
        assert not read(table, f"large{number}", bytes(MIB))
        assert read(table, f"large{number}")
        assert l1.used_bytes <= l1.max_bytes


def test_a_tiny_l1_holds_whatever_fits_and_forgets_a_key_that_outgrows_it():
    roomy = L1(MIB)
    put(roomy.table(), "key", bytes(5000))
    l1 = L1(roomy.used_bytes)
    table = l1.table()
    put(table, "other")
    put(table, "key", bytes(5000))
    sweep_all(l1, 0)
    assert table.hit("key", 0) == bytes(5000)
    put(table, "key", bytes(6000))
    assert table.peek("key") is None


def test_the_default_budget_has_room_for_500_000_values_of_200_bytes():
    l1 = L1(256 * MIB // 100)
    table = l1.table()
    for number in range(6000):
        put(table, f"{number:064}", bytes(212))
    assert 5000 <= len(l1) < 6000


def test_entries_give_the_collector_nothing_to_walk():
    table = L1(256 * MIB).table()
    gc.collect()
    before = len(gc.get_objects())
    fill(table, 5000)
    assert len(gc.get_objects()) - before < 100


def test_sweep_frees_expired_entries_in_slices_and_never_early():
    l1 = L1(256 * MIB)
    table = l1.table()
    l1.sweep(0)
    fill(table, 3000, keep_until=1000)
    put(table, "key0", keep_until=2000)
    assert not l1.sweep(999.9)
    assert len(table) == 3000
    assert l1.sweep(1020)
    assert 2500 < len(table) < 3000
    sweep_all(l1, 1020)
    assert (len(table), table.expired, l1.evictions) == (1, 2999, 0)


def test_cleared_entries_vanish_at_once_and_make_room_before_any_other():
    l1 = L1(256 * MIB, 1000)
    cleared, kept = l1.table(), l1.table()
    fill(kept, 500)
    fill(cleared, 500)
    cleared.clear()
    assert (len(l1), len(cleared), cleared.peek("key1"), cleared.hottest(5)) == (500, 0, None, [])
    fill(cleared, 500, b"new")
    sweep_all(l1, 0)
    assert (len(kept), len(cleared), l1.evictions) == (500, 500, 0)
    assert (kept.hit("key1", 0), cleared.hit("key1", 0)) == (b"value", b"new")


def test_sweep_finishes_a_shrink():
    l1 = L1(8 * MIB)
    table = l1.table()
    fill(table, 10_000)
    for _ in range(10):
        read(table, "key77")
    l1.resize(100_000, None)
    sweep_all(l1, 0)
    assert 90_000 < l1.used_bytes <= 100_000
    assert table.hit("key77", 0) == b"value"


def test_hottest_names_found_keys_best_first():
    l1 = L1(256 * MIB)
    table, other = l1.table(), l1.table()
    fill(table, 5000)
    for key, reads in [("key4000", 40), ("key7", 90), ("key2500", 3)]:
        for _ in range(reads):
            read(table, key)
    for _ in range(200):
        read(table, "absent", found=False)
        read(other, "elsewhere")
    assert table.hottest(3) == ["key7", "key4000", "key2500"]
    assert len(set(table.hottest(9000))) == 5000
