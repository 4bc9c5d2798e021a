"""The tuner keeps only what is right and clearly faster, and the ops then use it."""

import json
import multiprocessing
from itertools import cycle
from types import SimpleNamespace

import pytest
import torch

import genai_ops
from genai_ops import _backends
from genai_ops.bench import timing
from genai_ops.bench.case import Shape, Work
from genai_ops.bench.runner import Settings
from genai_ops.bench.worker import InThisProcess
from genai_ops.cli import main, tune
from genai_ops.runtime import tuning_cache
from genai_ops.runtime.backends import LIBRARIES, Library, use_kernel
from genai_ops.tuning import cache, tuner
from gpu.problems import ck_tiles
from simulated import units_run
from support import BF16, check_op, integers, powers_of_two, rowwise_operands, run_python
from tools import tables

CPU = LIBRARIES["cpu"]
SCOPE, CHOICES = CPU.tuning_scope(CPU.loaded, 0), CPU.loaded.choices.split()
PROBLEM = "gemm 2 40 300 1 bfloat16 bfloat16 0 0 0 1"  # As version 1 names it.
WORK = Work("bf16bf16bf16", Shape(2, 40, 300), 1)


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.setenv("GENAI_OPS_TUNING_CACHE", str(tmp_path / "new/tuning.json"))
    return cache.path()


def freshly_loaded():
    return Library(CPU.path, "cpu").loaded


@pytest.mark.parametrize("choice", tuner.candidates_for(PROBLEM, CHOICES))
def test_every_cpu_blocking_is_right(backend, choice):
    if not backend.startswith("cpu"):
        pytest.skip("tests/gpu/ runs this back end's choices")
    with use_kernel(choice):
        for m, n in ((1, 9), (17, 70), (29, 5), (530, 3), (40, 800)):
            check_op("f8f8bf16_rowwise", *rowwise_operands(m, n, 70))
        check_op(
            "f8f8bf16_groupwise",
            integers(3, 260),
            integers(9, 260),
            powers_of_two(3, 3),
            powers_of_two(3, 1),
        )


def with_gains(monkeypatch, *gains):
    """Each race gives blocking_tiles the next gain, and the other choices none."""
    each = cycle(gains)
    monkeypatch.setattr(
        timing,
        "race",
        lambda timers, _: (
            dict.fromkeys(timers, 1.0) | {"blocking_tiles": 1 / next(each)}
            if "blocking_tiles" in timers
            else dict.fromkeys(timers, 1.0)
        ),
    )


@pytest.mark.usefixtures("quickly")
@pytest.mark.parametrize(
    ("gains", "winner"),
    [
        ((1.2, 1.19, 1.21), "blocking_tiles"),
        ((1.5, 1, 1, 1, 1, 1), None),
        ((1.6, 0.9), None),
        ((1.015,), None),
    ],
    ids=["clear", "lucky once", "noisy", "tiny"],
)
def test_a_winner_must_beat_the_default_beyond_noise(monkeypatch, gains, winner):
    with_gains(monkeypatch, *gains)
    outcome = tuner.tune(InThisProcess(), WORK, Settings("cpu", 5, 0), CHOICES)
    assert (outcome.problem, outcome.winner) == (PROBLEM, winner)


@pytest.mark.usefixtures("quickly")
def test_a_wrong_candidate_never_wins(monkeypatch):
    with_gains(monkeypatch, 2)
    right = genai_ops.bf16bf16bf16
    monkeypatch.setattr(
        genai_ops,
        "bf16bf16bf16",
        lambda x, w: right(x, w) * (_backends._settings.get().kernel != "blocking_tiles"),
    )
    outcome = tuner.tune(InThisProcess(), WORK, Settings("cpu", 5, 0), CHOICES)
    assert (outcome.winner, list(outcome.rejected)) == (None, ["blocking_tiles"])


@pytest.mark.usefixtures("quickly")
def test_the_command_stores_a_winner_and_later_takes_it_back(path, monkeypatch, capsys):
    monkeypatch.setattr(tune, "sessions", lambda *_, real=tune.sessions: real("cpu", 1))
    command = ["tune", "--backend", "cpu", "--op", "bf16bf16bf16,silu_mul", "--shapes", "2x40x300"]
    for gain, tuned in ((1.3, {PROBLEM: "blocking_tiles"}), (1, {})):
        with_gains(monkeypatch, gain)
        assert main(command) == 1
        assert freshly_loaded().tuned == tuned
    assert (
        "skipped: silu_mul 2x40x300: this back end has only one kernel" in capsys.readouterr().err
    )


def test_a_new_process_uses_the_choice(path):
    """Tiles add in another order than dot products do, which these operands show."""
    code = "import torch, genai_ops; x = torch.ones(2, 300).bfloat16()\n"
    code += "x[:, 0], x[:, -12] = 2**30, -2**30\n"
    code += "print(genai_ops.bf16bf16bf16(x, torch.ones(40, 300).bfloat16())[0, 0].item())"
    x, w = torch.ones(2, 300, dtype=BF16), torch.ones(40, 300, dtype=BF16)
    x[:, 0], x[:, -12] = 2**30, -(2**30)
    with use_kernel("blocking_tiles"):
        tiled = genai_ops.bf16bf16bf16(x, w)[0, 0].item()
    assert tiled != genai_ops.bf16bf16bf16(x, w)[0, 0].item()
    path.parent.mkdir()
    path.write_text(
        json.dumps(
            {"version": 1, "devices": {SCOPE.device: {SCOPE.pin: {PROBLEM: "blocking_tiles"}}}}
        )
    )
    assert float(run_python(code)) == tiled


def test_a_gpu_back_end_follows_its_choices(simulator, monkeypatch):
    row = [row for row in ck_tiles(simulator[-6:]) if row.family == "rowwise"][-1]
    fp8 = genai_ops.default_fp8()
    problem = PROBLEM.replace("300", "512").replace("bfloat16", str(fp8).removeprefix("torch."))
    monkeypatch.setattr(LIBRARIES[simulator].loaded, "tuned", {problem: row.name})
    for n, is_chosen in ((40, True), (41, False)):
        units_run(simulator)
        check_op("f8f8bf16_rowwise", *rowwise_operands(2, n, 512, fp8, fp8))
        assert (row.name in units_run(simulator)) == is_chosen


def test_simulated_timings_never_enter_it(path, capsys):
    assert main(["tune", "--backend", "ck-sim-gfx942"]) == 2
    assert ("is a simulator" in capsys.readouterr().err, path.exists()) == (True, False)


def cache_of(pins):
    return json.dumps({"version": 1, "devices": {SCOPE.device: pins}})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"version": 1, "dev', "it is not JSON"),
        ("", "it is not JSON"),
        ("[1]", "it is not a tuning cache"),
        (cache_of({SCOPE.pin: {PROBLEM: 3}}), "it is not a tuning cache"),
        (" " * (17 << 20), "over the limit"),
        ('{"version": 2}', "it has version 2"),
        (cache_of({"an old pin": {PROBLEM: "blocking_tiles"}}), "made with other kernels"),
        (cache_of({SCOPE.pin: {PROBLEM: "gone"}}), "chooses 'gone'"),
    ],
    ids=lambda value: value[-14:],
)
def test_a_damaged_or_stale_cache_gives_a_warning_and_the_default(path, text, message):
    path.parent.mkdir()
    path.write_text(text)
    with pytest.warns(UserWarning, match=f"not using its tuning cache: .*{message}"):
        assert freshly_loaded().tuned == {}


def test_writing_loses_nothing(path):
    cache.record(cache.Scope("another device", "pin"), "p", "c", ["c"])
    cache.record(SCOPE, PROBLEM, CHOICES[0], CHOICES)
    assert json.loads(path.read_text())["devices"]["another device"] == {"pin": {"p": "c"}}
    path.write_text('{"version": 2}')
    with pytest.raises(cache.NewerCacheError):
        cache.record(SCOPE, PROBLEM, CHOICES[0], CHOICES)
    path.write_text("damaged")
    with pytest.warns(UserWarning, match=r"now tuning\.json\.damaged"):
        cache.record(SCOPE, PROBLEM, CHOICES[1], CHOICES)
    assert (path.with_suffix(".json.damaged").read_text(), freshly_loaded().tuned) == (
        "damaged",
        {PROBLEM: CHOICES[1]},
    )


@pytest.mark.filterwarnings("ignore:.*fork")
def test_concurrent_writers(path):
    def write(writer):
        for number in range(15):
            cache.record(SCOPE, f"problem {writer} {number}", CHOICES[0], CHOICES)

    import filelock  # noqa: F401 (once, and not in each writer)

    writers = [
        multiprocessing.get_context("fork").Process(target=write, args=(i,)) for i in range(4)
    ]
    for writer in writers:
        writer.start()
    for writer in writers:
        writer.join()
    assert len(freshly_loaded().tuned) == 60


@pytest.mark.parametrize(
    ("released", "now"),
    [
        ("rowwise_256x256x128_2x2_mfma16_store8_intrawave_v3_whole_k", "rowwise_256x256x128"),
        ("rowwise_grouped_128x128x128_2x2_mfma32_store1_interwave_v1", "rowwise_128x128x128"),
        ("weight_only_16x16x256_1x1_mfma16_store1_intrawave_v1", "weight_only_16x32x256"),
        ("f32_grouped_32x64x32_1x2_mfma32_store1_intrawave_v1", "f32_32x64x32"),
    ],
)
@pytest.mark.filterwarnings("error")
def test_a_released_ck_tile_stands_for_the_nearest_one(path, released, now):
    names = [row.name for row in tables.ck_tiles("gfx942")]
    backend = SimpleNamespace(choices=" ".join(f"{name}_split2 {name}" for name in names))
    (successor,) = (name for name in names if name.startswith(now))
    cache.record(SCOPE, PROBLEM, "any", ["any"])
    path.write_text(path.read_text().replace('"any"', f'"{released}"'))
    tuning_cache.load_into(backend, SCOPE)
    assert backend.tuned == {PROBLEM: successor}
    cache.record(SCOPE, "another problem", names[0], names)
    assert json.loads(path.read_text())["devices"][SCOPE.device][SCOPE.pin][PROBLEM] == successor


RELEASED_AND_KEPT = (
    "rowwise_16x64x128_1x1_pingpong_swapped",
    "rowwise_64x64x128_1x2_pingpong_swapped",
    "rowwise_128x128x128_2x1_pingpong_fast",
    "rowwise_128x128x128_2x1_cooperative",
    "blockwise_16x128x128_1x1_cooperative_swapped",
    "blockwise_128x128x128_1x2_cooperative",
    "weight_only_128x128x64_1x1_cooperative_swapped",
    "bf16_64x64x64_1x1_pingpong_swapped",
    "bf16_128x128x64_2x1_pingpong",
    "int8_128x128x128_1x2_pingpong",
)


@pytest.mark.parametrize(
    ("released", "now"),
    [
        (
            "rowwise_grouped_16x128x128_1x1_pingpong_swapped",
            "rowwise_16x64x128_1x1_pingpong_swapped",
        ),
        ("rowwise_grouped_128x128x128_1x2_cooperative", "rowwise_128x128x128_2x1_cooperative"),
        ("blockwise_grouped_128x128x128_1x2_cooperative", "blockwise_128x128x128_1x2_cooperative"),
        ("bf16_grouped_64x128x64_1x1_pingpong", "bf16_64x64x64_1x1_pingpong_swapped"),
        *[(name, name) for name in RELEASED_AND_KEPT],
    ],
)
@pytest.mark.filterwarnings("error")
def test_a_released_cutlass_tile_stands_for_the_nearest_one(path, released, now):
    names = [row.name for row in tables.cutlass_tiles()]
    backend = SimpleNamespace(choices=" ".join(f"{name}_split2 {name}" for name in names))
    cache.record(SCOPE, PROBLEM, released, [released])
    tuning_cache.load_into(backend, SCOPE)
    assert backend.tuned == {PROBLEM: now}
