"""Verdicts, on made-up runs whose truth is known."""

import json
import math
import random
import re
import sys

import pytest

from genai_ops.bench import compare, results, stats
from genai_ops.bench.case import Shape, Work
from genai_ops.bench.results import Contender, Results, Row
from genai_ops.cli import main
from support import table_rows


def made_up(seed, factors=(1,), noise=0.01, drift=0.05, processes=5, error=0.002, peer="peer"):
    """The machine's speed drifts between runs and processes, for ours and the peer alike."""
    draw, rows = random.Random(seed), []
    for m, factor in enumerate(factors, 1):
        run, own = math.exp(draw.gauss(0, drift)), math.exp(draw.gauss(0, 0.01))
        speeds = [1e-3 * run * math.exp(draw.gauss(0, drift)) for _ in range(processes)]
        ours = [factor * own * speed * math.exp(draw.gauss(0, noise)) for speed in speeds]
        contenders = {
            "ours": Contender(error, ours),
            peer: Contender(0, [2 * speed for speed in speeds]),
        }
        rows.append(Row(Work("op", Shape(m, 1, 1), 1), contenders))
    return Results({"device": "x"}, {"torch": "2"}, {}, {}, "", rows, is_complete=True)


def verdicts(base, new):
    return [change.verdict for change in compare.compare(base, new).changes]


def test_students_quantiles():
    assert [stats.t_quantile(0.05, freedom) for freedom in (1, 4, 200)] == pytest.approx(
        [12.706, 2.776, 1.972], rel=1e-3
    )


def test_each_verdict():
    assert verdicts(made_up(0, [1, 1, 1]), made_up(1, [1.2, 0.8, 1])) == [
        "slower",
        "faster",
        "within noise",
    ]
    assert verdicts(made_up(0, noise=0.3), made_up(1, noise=0.3)) == ["too noisy to tell"]
    assert verdicts(made_up(0, processes=1), made_up(1, [3], processes=1)) == ["too noisy to tell"]


@pytest.mark.parametrize("peer", ["peer", "our other op"], ids=["with a peer", "without"])
def test_drift_and_many_cases_raise_few_false_alarms(peer):
    runs = [made_up(seed, [1] * 30, noise=0.02, peer=peer) for seed in range(80)]
    assert (
        sum(
            compare.compare(*pair).has_regression
            for pair in zip(runs[::2], runs[1::2], strict=True)
        )
        <= 2
    )


def test_a_tenth_shows_through_drift():
    assert (
        sum(verdicts(made_up(seed), made_up(-seed, [1.1])) == ["slower"] for seed in range(1, 21))
        >= 18
    )


@pytest.fixture
def command(tmp_path, capsys):
    def run(*sides):
        for name, side in zip("ab", sides, strict=True):
            (tmp_path / name).write_text(side if isinstance(side, str) else side.to_json())
        return main(["compare", str(tmp_path / "a"), str(tmp_path / "b")]), "".join(
            capsys.readouterr()
        )

    return run


def test_exit_statuses_and_warnings(command):
    base, elsewhere, broken = made_up(0), made_up(1, [1, 1]), made_up(1)
    assert command(base, made_up(1, [1.3]))[0] == 1
    status, text = command(base, made_up(1, error=0.004))
    assert (status, "2.0e-03 to 4.0e-03 WORSE" in text) == (1, True)
    broken.rows[0].skipped = "its result is wrong"
    assert command(base, broken) == (
        1,
        "no longer runs: op 1x1x1: its result is wrong\nThere is a regression.\n",
    )

    elsewhere.machine, elsewhere.versions, elsewhere.is_complete = (
        {"device": "y"},
        {"torch": "3"},
        False,
    )
    status, text = command(base, elsewhere)
    assert (status, table_rows(text)[0][-1]) == (0, "nothing")  # Another torch is another peer.
    for warning in (
        "machines differ: device was x, and is y",
        "torch was 2",
        "interrupted",
        "1 of the cases were measured in only one",
    ):
        assert warning in text


def test_one_process_gives_a_change_but_no_verdict():
    runs = [made_up(0, [factor], noise=0, processes=1) for factor in (1, 2)]
    (change,) = compare.compare(*runs).changes
    assert (change.interval[1], change.verdict) == (pytest.approx(1), compare.TOO_NOISY)


def test_the_times_shown_agree_with_the_verdict(command):
    base, new = made_up(0, drift=0), made_up(1, [1.5], drift=0)
    for contender in new.rows[0].contenders.values():  # The machine has become much faster.
        contender.samples = [sample * 0.6 for sample in contender.samples]
    status, text = command(base, new)
    ((_, _, before, after, change, _, verdict, *_),) = table_rows(text)
    before, after = (float(each[:-3]) * (1000 if "ms" in each else 1) for each in (before, after))
    assert (status, verdict) == (1, "slower")
    assert after / before - 1 == pytest.approx(float(change[:-1]) / 100, abs=0.01)
    assert re.search(r"as timed, it was (89|9\d)\d\.\d µs", text)


GOOD = made_up(0).to_json()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (GOOD[:-50], "line"),
        ("[]", "it is not what"),
        (GOOD.replace('"version": 1', '"version": 2'), "it has version 2"),
        (GOOD.replace('"threads": 1', '"threads": "x"'), "$.rows[0].work.threads"),
        (GOOD.replace('"samples": [', '"samples": [0,'), "no time or size"),
        (GOOD.replace('"samples": [', '"samples": [NaN,'), "no time or size"),
        (GOOD.replace('"op": "op"', '"op": "other"'), "no measured case in common"),
        ("[" * 10**5, "recursion"),
    ],
    ids=lambda value: value[-12:],
)
def test_bad_input(command, text, message):
    status, printed = command(GOOD, text)
    assert (status, message in printed) == (2, True)


def test_a_file_of_version_1_opens(tmp_path):
    row = {
        "work": {"op": "Fp8Linear", "shape": [1, 2, 3], "threads": 2},
        "contenders": {"ours": {"error": 0.002, "samples": [1, 3, 2]}},
    }
    about = {"machine": {}, "versions": {}, "pins": {}, "tuned": {}, "started": ""}
    (tmp_path / "old").write_text(
        json.dumps({"format": "genai-ops bench", "version": 1, **about, "rows": [row]}), "utf-16"
    )
    (found,) = results.read(tmp_path / "old").measured
    assert (found.work.name, found.ours.value) == ("Fp8Linear 1x2x3", 2)


def test_paired_mode_runs_each_build_and_sees_a_wrong_one(tmp_path, capsys):
    """The second build's GEMM sleeps for thousands of times as long as it takes, or is wrong."""
    (tmp_path / "sitecustomize.py").write_text("""
import time, genai_ops
right = genai_ops.bf16bf16bf16
genai_ops.bf16bf16bf16 = lambda x, w: time.sleep(0.05) or right(x, w) * len(x)
""")
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/python").write_text(
        f'#!/bin/sh\nPYTHONPATH={tmp_path} exec {sys.executable} "$@"\n'
    )
    (tmp_path / "bin/python").chmod(0o755)
    options = [
        "--op",
        "bf16bf16bf16",
        "--shapes",
        "1x8x8,2x8x8",
        "--seconds",
        "0",
        "--processes",
        "5",
    ]
    assert main(["compare", "--paired", sys.executable, str(tmp_path), *options]) == 1
    out = capsys.readouterr().out
    ((*_, verdict, _, anchor),) = table_rows(out)
    assert (verdict, anchor) == ("slower", "taking turns")
    assert "no longer runs: bf16bf16bf16 2x8x8: its result is wrong" in out


def test_paired_mode_with_a_python_that_lacks_the_package(capsys):
    assert main(["compare", "--paired", "/bin/false", "/bin/false"]) == 2
    assert "/bin/false cannot run this release's benchmarks" in capsys.readouterr().err
