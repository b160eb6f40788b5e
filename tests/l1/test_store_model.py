"""Random operations against a plain model, with an audit of the store's insides."""

from random import Random

import pytest

from pannier_sidecar.cache.l1 import L1, record
from pannier_sidecar.cache.l1.storage import ROW_BYTES
from pannier_sidecar.cache.model import Entry
from tests.l1.support import sweep_all


def audit(l1, tables):
    store = l1._storage
    slots, policy, arena = store._slots, store.policy, store.arena

    def members(rings):
        found = {label: list(rings.members(label)) for label in rings.heads}
        for label, ring in found.items():
            assert all(rings.labels[s] == label and rings.before[rings.after[s]] == s for s in ring)
        return found

    def flat(rings):
        return sorted(slot for ring in rings.values() for slot in ring)

    queues = members(slots.queues)
    assert flat(queues) == list(range(1, slots.count + 1))
    assert len(queues.pop(0, [])) == slots.vacancies
    live = flat(queues)
    generations = members(store.generations)
    assert live == flat(generations) == flat(members(store._expiry._rings))
    assert policy.entries == len(live)
    assert l1.used_bytes == sum(policy.weights[slot] for slot in live)
    for queue in range(1, 5):
        assert policy._queue_weights[queue] == sum(policy.weights[s] for s in queues.get(queue, []))
    assert policy._negatives == sum(map(policy.is_negative, live))
    assert all(store.index.find(store.index.codes[slot]) == slot for slot in live)

    unused = sum(
        len(arena.chunks[cells.chunk_ids[-1]]) - cells.end
        for cells in arena._classes.values()
        if cells.chunk_ids
    )
    mapped = sum(map(len, arena.chunks.values()))
    assert mapped - unused == l1.used_bytes - ROW_BYTES * len(live)
    arrays = [*slots._columns, store.index.buckets, policy._ghosts._cells]
    assert sum(len(a) * a.itemsize for a in arrays) <= ROW_BYTES * (slots.count + 1)

    for table in tables:
        assert len(table) == len(generations.get(table._generation, []))
        for key, hot in table._hot.items():
            reply, slot = hot.reply, hot.slot
            assert record.read_key(*arena.locate(slot)) == key.encode()
            assert table.peek(key).reply == reply


def random_entry(random):
    size = int(random.lognormvariate(4, 2.2)) % 300_000
    tags = tuple(f"tág{n}" for n in range(random.choice([0, 0, 1, 5])))
    ids = random.getrandbits(63), random.getrandbits(63)
    times = float("-inf"), random.randrange(64) / 8, random.random(), random.random()
    return Entry(random.randbytes(size), random.random() < 0.85, tags, *ids, *times)


@pytest.mark.parametrize("seed", range(8))
def test_l1_never_answers_with_anything_but_the_last_put(seed):
    random = Random(seed)
    max_entries = None
    l1 = L1(2_000_000)
    tables = [l1.table() for _ in range(3)]
    models = [{} for _ in tables]
    now, hits = 0.0, 0
    for step in range(12_000):
        now += 0.01
        table, model = random.choice(list(zip(tables, models, strict=True)))
        key = f"ключ{int(random.paretovariate(0.25)) % 2000}"
        known, present = model.get(key), table.peek(key)
        assert present is None or present == known["entry"]
        action = random.random()
        if action < 0.45:
            answers = present and now < known["serve_until"]
            for _ in range(random.choice([1, 1, 1, 40])):  # enough to make it a hot reply
                assert table.hit(key, now) == (present.reply if answers else None)
                hits += bool(answers)
            if not answers:
                table.touch(key)
        elif action < 0.85 and not (present and random.random() < 0.8):
            entry, ceiling = random_entry(random), max(l1.max_bytes, l1.used_bytes)
            times = {"serve_until": now + random.random() * 9, "keep_until": now + 40 * action}
            table.put(key, entry, **times)
            model[key] = {"entry": entry, **times}
            assert l1.used_bytes <= ceiling
            assert table.peek(key) == entry or len(entry.reply) > 0.9 * l1.max_bytes - 500
        elif action < 0.93:
            serve_until = now + random.random() * 9
            table.confirm(key, serve_until)
            if present:
                known["serve_until"] = serve_until
        elif action < 0.95:
            assert table.drop(key) == (present is not None)
            model.pop(key, None)
        elif action < 0.953:
            table.revalidate(["tág0"])
            for held in (held for each in models for held in each.values()):
                if held["entry"].tags:
                    held["serve_until"] = 0
        elif action < 0.954:
            table.clear()
            model.clear()
        elif action < 0.955:
            max_entries = random.choice([None, None, None, 1, 7, 300])
            l1.resize(random.choice([3000, 100_000, 2_000_000, 8_000_000]), max_entries)
        elif action < 0.98:
            l1.sweep(now)
        if step % 500 == 0:
            audit(l1, tables)
            sweep_all(l1, now)
            assert l1.used_bytes <= l1.max_bytes
            assert len(l1) <= (max_entries or len(l1))
            assert all(model[key]["keep_until"] > now - 1 for key in model if table.peek(key))
    assert sum(table.hits for table in tables) == hits > 0
    sweep_all(l1, now + 100)
    audit(l1, tables)
    assert (len(l1), l1.used_bytes, l1._storage.arena.chunks) == (0, 0, {})
