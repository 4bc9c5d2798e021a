"""`genai-ops bench`: its checks, its method and its files."""

import csv
import dataclasses
import itertools
import json
import re
import signal
import subprocess
import sys
import time
import weakref
from html.parser import HTMLParser
from types import SimpleNamespace

import pytest
import torch

import genai_ops
from genai_ops.bench import (
    devices,
    figures,
    gemm_cases,
    gpu_runtimes,
    low_bit_cases,
    machine,
    microscale_cases,
    peers,
    report,
    results,
    runner,
    targets,
    timing,
)
from genai_ops.bench.case import NotMeasured, Shape, Work
from genai_ops.bench.cases import CASES, MOE
from genai_ops.bench.results import Contender, Results, Row
from genai_ops.bench.worker import sessions
from genai_ops.cli import main
from support import table_rows

SMALL = ["--shapes", "3x160x200"]


@pytest.fixture
def bench(quickly, tmp_path):
    def run(*options, status=0):
        assert main(["bench", *quickly, "--out", str(tmp_path / "out.json"), *options]) == status
        return results.read(tmp_path / "out.json")

    return run


@pytest.mark.parametrize(
    "op",
    [
        op
        for op in CASES
        if not op.startswith(("decoding", "prompt", "load-memory", "quantize-memory"))
    ],
)
def test_every_case_is_right_and_has_a_peer(bench, op, monkeypatch, capsys):
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)
    shape = "3x160x192" if op in low_bit_cases.CASES | microscale_cases.CASES else SMALL[1]
    shape = "3x160x192" if op in MOE else shape
    (row,) = bench("--op", op, "--shapes", shape, "--indices", "zipf", "--experts", "9").rows
    assert row.ours.error < (0.06 if op in MOE else 2**-7 if op.endswith("-a8") else 0.003)
    assert row.ours.value > 0
    assert (row.bytes > 0) == (row.unit != "B")
    assert (row.baseline is None) == op.startswith("tbe-bf16")  # FBGEMM has no such tables.
    assert not any("wrong" in reason for reason in row.absent.values())
    assert table_rows(capsys.readouterr().out)[0][0].startswith(f"{op} {shape}")


def test_aiters_table_of_fused_moe_chooses_the_op(bench, tmp_path):
    (tmp_path / "fmoe.csv").write_text(
        "token,model_dim,inter_dim,expert,topk,q_dtype_w,use_g1u1\n3,64,32,5,2,torch.int8,0\n"
    )
    (row,) = bench("--shapes", str(tmp_path / "fmoe.csv")).rows
    assert row.work.name == "fused_moe-int8 3x32x64 5 groups top 2 no gate"
    assert row.baseline.startswith("transformers")


def test_an_op_that_raises_costs_one_case(bench, monkeypatch):
    right = genai_ops.bf16bf16bf16
    monkeypatch.setattr(genai_ops, "bf16bf16bf16", lambda x, w: right(x, w).view(2, -1))
    first, second = bench("--op", "bf16bf16bf16", "--shapes", "1x7x8,2x7x8", status=1).rows
    assert ("is invalid for input" in first.skipped, second.is_measured) == (True, True)


def test_a_wrong_result_is_not_timed(bench, monkeypatch, capsys):
    right = genai_ops.bf16bf16bf16
    monkeypatch.setattr(genai_ops, "bf16bf16bf16", lambda x, w: right(x, w) * 1.02)
    assert bench("--op", "bf16bf16bf16", *SMALL, status=1).measured == []
    assert "its result is wrong: the error is 0.02" in capsys.readouterr().err


def test_a_peer_that_is_absent_wrong_or_something_else_is_shown_up(bench, monkeypatch, capsys):
    monkeypatch.setattr(peers, "_PEERS", [])
    monkeypatch.setattr(gemm_cases, "eight_bit_peers", lambda *_: {})
    peers.peer("missing")(lambda o: peers.library("no_such_module", "no-such-package"))
    peers.peer("wrong")(lambda o: lambda: torch.zeros(3, 160))
    peers.peer("said to be FP8")(lambda o: lambda: o.x.bf16.float() @ o.w.bf16.float().T)
    (row,) = bench(*SMALL).rows
    assert (row.baseline, list(row.absent)) == ("said to be FP8", ["missing", "wrong"])
    notes = capsys.readouterr().err
    assert "missing is left out: it is not installed; run `pip install no-such-package`" in notes
    assert "wrong is left out: its result is wrong" in notes
    assert {"aten::_to_copy", "aten::mm"} <= set(row.contenders[row.baseline].ran)
    assert "said to be FP8 ran aten::" in notes


def test_weights_rotate_past_the_last_level_cache(monkeypatch):
    seen = set()
    monkeypatch.setattr(genai_ops, "bf16bf16bf16", lambda x, w: seen.add(w.data_ptr()))
    case = CASES["bf16bf16bf16"](Work("", Shape(1, 1024, 2048), 1), devices.device_for("cpu"))
    for _ in range(devices.MOST_COPIES):
        case.ours()
    assert len(seen) * case.cold_bytes >= machine.cold_bytes()


def test_turns_cancel_drift_and_stop_once_they_agree():
    order = []

    def timer(name, seconds):
        def turn():
            order.append(name)
            return seconds * (1 + (len(order) - 1) // 2)  # Each round is slower than the last.

        return turn

    times = timing.race({"a": timer("a", 1), "b": timer("b", 3)}, seconds=600)
    assert (times["b"] / times["a"], "".join(order)) == (pytest.approx(3), "abba" * 4)


def test_a_shape_too_large_for_memory_is_skipped(bench, capsys):
    ops = "Fp8Linear,i8i8bf16,silu_mul,tbe-int8,f8f8bf16_rowwise_batched,"
    ops += "block_bucketize_sparse_features"
    found = bench(
        "--op", ops, "--shapes", "99999999x99999999x99999999,2x64x96", "--peers", "none", status=1
    )
    assert [bool(row.skipped) for row in found.rows] == [True, False] * 6
    assert capsys.readouterr().err.count(": it needs about") == 6


@pytest.mark.parametrize(
    "option",
    [
        ["--shapes", "1x2"],
        ["--shapes", "0x4x4"],
        ["--threads", "0"],
        ["--processes", "0"],
        ["--seconds", "nan"],
        ["--op", "x"],
        ["--out", "/no/such/folder/out.json"],
        ["--report", "."],
    ],
)
def test_a_bad_option_is_named(capsys, option):
    with pytest.raises(SystemExit, match="2"):
        main(["bench", *option])
    assert f"argument {option[0]}" in capsys.readouterr().err


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.text = set(), ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags |= {tag, *(name for name, _ in attributes)}

    def handle_data(self, data):
        self.text += data


def test_labels_stay_text(bench, tmp_path, capsys):
    labels = [
        "=1+cmd|' /C calc'!A0",
        "<script>x</script>",
        '"><img src=x>',
        "@SUM(1)",
        "{{7*7}}[red]\x1b[2J",
    ]
    with (tmp_path / "shapes.csv").open("w", newline="") as file:
        csv.writer(file).writerows(
            [("name", *"MNK"), *((label, m, 8, 8) for m, label in enumerate(labels, 1))]
        )
    files = [
        f"--{option}={tmp_path / name}"
        for option, name in (("shapes", "shapes.csv"), ("csv", "out.csv"), ("report", "out.html"))
    ]
    assert [row.work.label for row in bench(*files, "--peers", "F.linear fp32").rows] == labels
    assert "\x1b" not in capsys.readouterr().out
    page = Page((tmp_path / "out.html").read_text())
    assert {"svg", "rect", "circle", "polyline"} <= page.tags
    assert page.tags.isdisjoint({"script", "img", "src", "href"})
    assert all(figures.printable(label) in page.text for label in labels)
    rows = [
        row
        for row in csv.DictReader((tmp_path / "out.csv").read_text().splitlines())
        if row["contender"] == "ours"
    ]
    assert [row["label"] for row in rows[:4]] == ["'" + labels[0], *labels[1:3], "'" + labels[3]]
    assert float(rows[0]["tflops"]) == pytest.approx(2 * 8 * 8 / float(rows[0]["value"]) / 1e12)


def test_the_figures_of_a_row():
    def row(peer):
        work = Work("op", Shape(1, 1, 1), 1, target=1.5, series="all", series_target=2.1)
        return Row(
            work,
            {"ours": Contender(0.002, [0.01] * 3), "p": Contender(0, [peer] * 3)},
            flops=1e9,
            bytes=1e7,
        )

    run = Results(
        {}, {}, {}, {}, "", [row(0.01), row(0.04)], {"1": {"memory": 1e10, "float": 2e11}}
    )
    assert list(figures.cells(run, run.rows[0]).values())[2:] == [
        "10.00 ms",
        "0.100",
        "1.0",
        "50%",
        "2.0e-03",
        "1.00× ±0%",
        "p",
        "1.5× MISSED",
        "",
        "",
    ]
    assert figures.cells(run, run.rows[1])["target"] == "1.5×"
    assert list(figures.series(run)[0].values()) == [
        "all",
        "1",
        "2",
        "2.00×",
        "1.00×",
        "1x1x1",
        "2.1× MISSED",
        "",
    ]


def one_row(ours, peer, **options):
    work = Work("op", Shape(1, 1, 1), 1, **options)
    row = Row(work, {"ours": Contender(0, ours), "p": Contender(0, peer)}, flops=1e9, bytes=1e7)
    return Results({}, {}, {}, {}, "", [row], {"1": {"memory": 1e10, "float": 2e11}})


@pytest.mark.parametrize(
    ("ours", "peer", "noise"),
    [
        ([1, 1.01, 1], [2, 2, 2], ""),
        ([1, 1, 1], [1, 2, 4], "ratio too noisy"),
        ([1, 2, 4], [2, 4, 8], "time too noisy"),
        ([1, 2, 4], [2, 2, 2], "time and ratio too noisy"),
    ],
)
def test_a_noisy_figure_says_so_everywhere(ours, peer, noise):
    run = one_row(ours, peer, series="all")
    page = Page(report.to_html(run))
    assert figures.cells(run, run.rows[0])["noise"] == noise
    assert (f"{noise}" in page.text, "too noisy</text>" in report.to_html(run)) == (
        True,
        "ratio" in noise,
    )
    assert bool(figures.series(run)[0]["noise"]) == ("ratio" in noise)
    assert next(csv.DictReader(figures.to_csv(run).splitlines()))["too_noisy"] == noise[:-10]


def test_one_process_is_judged_by_its_own_turns(bench, monkeypatch):
    times = (1e-3 * 2 ** (turn**2 % 11) for turn in itertools.count())
    monkeypatch.setattr(devices.Device, "timer", lambda *_: lambda: next(times))
    assert bench(*SMALL, "--peers", "F.linear bf16").rows[0].noisy_figures == ["time", "ratio"]


def test_a_roofline_is_never_passed():
    run = one_row([1e-4], [1])
    assert figures.cells(run, run.rows[0])["roofline"] == "n/a"
    assert next(csv.DictReader(figures.to_csv(run).splitlines()))["roofline_share"] == ""
    assert "circle" not in Page(report.to_html(run)).tags


def test_the_page_explains_each_column():
    run = one_row([1, 2, 4], [2, 2, 2], target=1, series="all", series_target=1)
    run.rows[0].linear_seconds = 1
    html = report.to_html(run)
    headers = re.findall("<th[^>]*>(.*?)</th>", html)
    assert set(headers) == set(figures.MEANINGS)
    assert all(re.search(f"<dt>{re.escape(each)}</dt><dd>[^<]{{10}}", html) for each in headers)


@pytest.mark.parametrize("peers", ["none", "oneDNN fp32", "F.linear bf16"])
def test_the_time_of_plain_linear_is_always_there(bench, capsys, peers):
    ops = "Fp8Linear,i8i8bf16,f8f8bf16_rowwise_batched,f8f8bf16_rowwise_grouped_stacked"
    rows = bench("--op", ops, *SMALL, "--peers", peers).rows
    assert all(row.linear > 0 for row in rows)
    assert rows[0].baseline == (None if peers == "none" else peers)
    assert "| F.linear |" in re.sub(" +", " ", capsys.readouterr().out)


@pytest.mark.parametrize(
    ("target", "peers", "status"), [(1e-9, "F", 0), (1e9, "F", 1), (1e-9, "none", 1)]
)
@pytest.mark.parametrize("kind", ["target", "series_target"])
def test_a_missed_target_fails_on_request(bench, monkeypatch, kind, target, peers, status):
    work = Work("Fp8Linear", Shape(1, 8, 8), 1, series="all", **{kind: target})
    monkeypatch.setitem(targets.SETS, "gemm", lambda _: [work])
    assert bench("--targets", "gemm", "--peers", peers, "--fail-on-miss", status=status).measured
    assert bench("--targets", "gemm", "--peers", peers, status=0).measured


@pytest.mark.parametrize(
    "options",
    [
        "bench --shapes a.csv,b.csv --csv a.csv",
        "bench --shapes 1x2x3,b.csv --out ~/b.csv",
        "bench --shapes ~/a.csv --report link",
        "bench --shapes a.csv --csv hard",
        "bench --shapes set.yaml --csv a.csv",
        "bench --csv new --out ./new",
        "bench --out b.csv",
        "tune --shapes b.csv",
    ],
)
def test_no_command_overwrites_what_it_reads(tmp_path, monkeypatch, capsys, options):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    genai_ops.backends()  # The real cache is read by now.
    if "a.csv" not in options and "1x2x3" not in options:
        monkeypatch.setenv("GENAI_OPS_TUNING_CACHE", "b.csv")
    for name in ("a.csv", "b.csv"):
        (tmp_path / name).write_text("1x8x8\n")
    (tmp_path / "set.yaml").write_text("include: a.csv\nTests: [{M: 1, N: 8, K: 8}]")
    (tmp_path / "link").symlink_to("a.csv")
    (tmp_path / "hard").hardlink_to(tmp_path / "a.csv")
    assert main(options.split()) == 2
    assert "would overwrite" in capsys.readouterr().err
    assert {(tmp_path / name).read_text() for name in ("a.csv", "b.csv", "hard")} == {"1x8x8\n"}


def test_every_kind_of_target_runs(quickly):
    kinds = {
        (work.op, work.against): work
        for name in ("gemm", "sweep", "bucketize")
        for work in targets.SETS[name]([1])
    }
    works = [dataclasses.replace(work, shape=Shape(4, 128, 128)) for work in kinds.values()]
    with sessions("cpu", 1) as session:
        found = runner.begin(session, works, "cpu")
        runner.run(session, found, runner.Settings("cpu", 1, 0))
    assert all(row.ratio > 0 and row.baseline.startswith(row.work.against) for row in found.rows)
    assert {work.op for make in targets.SETS.values() for work in make([1, 2])} <= CASES.keys()


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGKILL], ids=["stopped", "killed"])
def test_an_interrupted_run_keeps_what_it_measured(tmp_path, stop):
    out, shapes = tmp_path / "out.json", ",".join(f"{m}x8x8" for m in range(1, 40))
    command = [
        sys.executable,
        "-m",
        "genai_ops.cli",
        "bench",
        "--shapes",
        shapes,
        "--peers",
        "none",
        "--out",
        out,
    ]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True
    ) as process:
        while not out.exists() and process.poll() is None:
            time.sleep(0.05)
        process.send_signal(stop)
        printed = process.communicate()[0]
    found = results.read(out)
    assert (found.is_complete, found.measured[0].work.shape) == (False, (1, 8, 8))
    assert (
        found.rooflines["2" if "2" in found.rooflines else str(torch.get_num_threads())]["memory"]
        > 0
    )
    assert stop == signal.SIGKILL or (process.returncode, len(table_rows(printed))) == (
        130,
        len(found.measured),
    )


def test_each_sample_has_its_own_process_and_a_crash_costs_one_case(tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(f"""
import os, genai_ops
right = genai_ops.bf16bf16bf16
def gemm(x, w):
    open(f"{tmp_path}/pid{{os.getpid()}}", "w").close()
    return os.abort() if len(x) == 2 else right(x, w)
genai_ops.bf16bf16bf16 = gemm
""")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    options = [
        "--op",
        "bf16bf16bf16",
        "--shapes",
        "1x8x8,2x8x8,3x8x8",
        "--processes",
        "3",
        "--seconds",
        "0",
    ]
    assert (
        main(["bench", *options, "--peers", "F.linear", "--out", str(tmp_path / "out.json")]) == 1
    )
    first, crashed, last = results.read(tmp_path / "out.json").rows
    assert crashed.skipped == "its process ended with SIGABRT"
    assert (len(first.ours.samples), len(last.ours.samples), len(list(tmp_path.glob("pid*")))) == (
        3,
        3,
        4,
    )
    assert json.loads((tmp_path / "out.json").read_text())["versions"]["torch"] == torch.__version__


@pytest.mark.parametrize("vendor", ["CuPy", "torch"])
def test_a_gpu_replays_whole_rotations_between_its_events(monkeypatch, vendor):
    """On stand-ins for CuPy and for ROCm's torch, where a call takes 0.1 ms."""
    clock, calls = SimpleNamespace(now=0.0, marks={}), []

    class Graph:
        def __enter__(self):
            self.first = len(calls)

        def __exit__(self, *_):
            self.calls = len(calls) - self.first

        def replay(self):
            clock.now += 0.1 * self.calls

    def record(event, stream):
        assert stream == 77
        clock.marks[event] = clock.now
        return (0,)

    facts = {
        "L2CacheSize": 50 << 20,
        "MultiProcessorCount": 132,
        "ClockRate": 1_980_000,
        "MemoryClockRate": 2_619_000,
        "GlobalMemoryBusWidth": 5120,
    }
    cuda = SimpleNamespace(
        Device=lambda _: SimpleNamespace(use=list, attributes=facts),
        Event=lambda: SimpleNamespace(ptr=object(), synchronize=list),
        runtime=SimpleNamespace(eventRecord=record),
        get_elapsed_time=lambda a, b: clock.marks[b.ptr] - clock.marks[a.ptr],
    )

    class Event:
        def __init__(self, enable_timing):
            self.synchronize = list

        def record(self):
            record(self, 77)

        def elapsed_time(self, end):
            return clock.marks[end] - clock.marks[self]

    names = (
        "L2_cache_size",
        "multi_processor_count",
        "clock_rate",
        "memory_clock_rate",
        "memory_bus_width",
    )
    properties = SimpleNamespace(**dict(zip(names, facts.values(), strict=True)))
    monkeypatch.setitem(sys.modules, "cupy", SimpleNamespace(cuda=cuda))
    monkeypatch.setattr(torch.version, "hip", "7" if vendor == "torch" else None)
    stand_ins = {
        "current_device": int,
        "get_device_name": str,
        "get_device_properties": lambda _: properties,
        "Event": Event,
        "CUDAGraph": Graph,
        "graph": lambda graph: graph,
    }
    for name, value in (
        stand_ins | {"current_stream": lambda: SimpleNamespace(cuda_stream=77)}
    ).items():
        monkeypatch.setattr(torch.cuda, name, value)

    gpu = devices.Gpu("cutlass")
    timer = gpu.timer(run := lambda: calls.append(1), copies=7)
    operands = weakref.ref(run)
    del run
    assert (timer(), operands() is not None) == (pytest.approx(1e-4), True)
    assert (len(calls) % 7, gpu.description()["timer"], gpu.facts.clock_mhz) == (0, vendor, 1980)
    assert gpu.facts.peak_bytes_per_second == pytest.approx(3.35e12, rel=0.01)
    assert gpu.cold_bytes == 3 * ((50 << 20) + gpu_runtimes._INFINITY_CACHE * (vendor == "torch"))


def test_a_simulator_is_not_timed():
    with pytest.raises(NotMeasured, match="is a simulator"):
        devices.device_for("ck-sim-gfx942")
