import gzip
import json
from functools import cache
from random import Random

import pytest

from pannier_sidecar.cache.l1 import L1
from pannier_sidecar.cli import main
from pannier_sidecar.terminal import CommandError
from pannier_sidecar.tools.simulate import Trace, optimal_hit_ratio
from tests.l1.support import put

CLEAN = b"a\nb\nc\na\nb\nc\na\nb\nc\na\n"


@pytest.fixture
def run(tmp_path, capsys):
    def run(*options, content=CLEAN, name="trace.txt"):
        if content is not None:
            (tmp_path / name).write_bytes(content)
        args = main.build_parser().parse_args(["simulate", str(tmp_path / name), *options])
        assert main.run(args) == 0
        return capsys.readouterr()

    return run


def test_load_and_latency_follow_from_the_hit_ratio(run):
    options = "--entries 3,2 --rate 200 --l2-hit-ratio 0.5 --l1-latency 1ms --l2-latency 10ms"
    result = json.loads(run(*options.split(), "--origin-latency", "1s", "--json").out)
    small, large = result["points"]
    assert (result["reads"], result["keys"]) == (10, 3)
    assert (small["entries"], small["lru_hit_ratio"], small["optimal_hit_ratio"]) == (2, 0, 0.5)
    assert large["hit_ratio"] == 0.7
    assert large["origin_loads_per_second"] == pytest.approx(30)
    assert large["mean_latency_seconds"] == pytest.approx(0.001 + 0.003 + 0.15)


def test_the_table_has_a_row_for_each_size(run):
    last_row = run().out.splitlines()[-1]
    assert last_row.split() == ["3", "3.9KiB", "70.0%", "70.0%", "70.0%", "300.0", "6.25", "ms"]


def test_a_size_holds_as_many_entries_as_a_real_l1(run):
    (point,) = json.loads(run("--sizes", "100KiB", "--value-size", "200", "--json").out)["points"]
    table = L1(100 * 1024).table()
    for number in range(500):
        put(table, f"{number}", bytes(212))
    assert point["entries"] == len(table)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("windows.txt", b"\xef\xbb\xbf" + CLEAN.replace(b"\n", b"\r\n")),
        ("loose.txt", b"\n" + CLEAN.replace(b"a\n", b" a\t\n\n", 2).rstrip()),
        ("trace.gz", gzip.compress(CLEAN, mtime=0)),
    ],
)
def test_a_trace_reads_the_same_however_it_was_saved(run, name, content):
    assert run(content=content, name=name) == run()


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("missing.txt", None, "No such file"),
        ("empty.txt", b"\n\n", "has no keys"),
        ("wide.txt", "a\n".encode("utf-16"), "not UTF-8"),
        ("cut.gz", gzip.compress(CLEAN, mtime=0)[:-9], "not a whole gzip"),
        ("plain.gz", CLEAN, "not a whole gzip"),
    ],
)
def test_a_bad_trace_is_refused_by_name(run, name, content, message):
    with pytest.raises(CommandError, match=f"{name}: .*{message}"):
        run(content=content, name=name)


@pytest.mark.parametrize(
    "options",
    ["--entries 0", "--entries 10,000", "--sizes 9", "--sizes x", "--rate nan", "--l2-hit-ratio 2"],
)
def test_a_bad_option_is_refused_by_name(run, options):
    with pytest.raises(CommandError, match=options.split()[0]):
        run(*options.split())


def test_a_log_with_times_is_pointed_out(run):
    assert "remove times" in run(content=b"10:00 a\n10:01 a\n").err


def test_the_curve_is_drawn(run, tmp_path):
    run("--plot", str(tmp_path / "curve.svg"), name="$_{.txt$")
    assert "Optimum" in (tmp_path / "curve.svg").read_text()
    with pytest.raises(CommandError, match="picture's type"):
        run("--plot", str(tmp_path / "curve"))


@pytest.mark.parametrize("seed", range(10))
def test_the_optimum_matches_an_exhaustive_search(seed):
    keys = Random(seed).choices("abcdef", k=40)

    @cache
    def most_hits(at, held):
        if at == len(keys):
            return 0
        wider = held | {keys[at]}
        choices = [wider] if len(wider) <= 3 else [wider - {key} for key in wider]
        return (keys[at] in held) + max(most_hits(at + 1, choice) for choice in choices)

    assert optimal_hit_ratio(Trace.of(keys), 3) == most_hits(0, frozenset()) / 40
