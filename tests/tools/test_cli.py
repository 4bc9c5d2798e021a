"""The genai-ops command. Nothing here asserts a speed."""

import subprocess
import sys

import pytest
import transformers

from genai_ops._backends import LIBRARIES, Library
from genai_ops.bench import gemm_cases, language_model, machine, measure, targets, timing
from genai_ops.bench.case import Case, NotMeasured, Shape
from genai_ops.bench.cases import CASES
from genai_ops.cli import bench, main
from support import run_python, table_rows

QUICK = ["--shapes", "2x64x96", "--seconds", "0"]


def test_info(capsys):
    assert main(["info"]) == 0
    out, backend = capsys.readouterr().out, LIBRARIES["cpu"].loaded
    assert f"back end cpu    {backend.target_name}" in out
    assert backend.variant in out


def test_info_and_bench_explain_a_bad_setting(capsys, monkeypatch):
    monkeypatch.setenv("GENAI_OPS_ISA", "avx1024")
    monkeypatch.setitem(LIBRARIES, "cpu", Library(LIBRARIES["cpu"].path, "cpu"))
    assert (main(["info"]), main(["bench"])) == (0, 2)
    for text in capsys.readouterr():
        assert "unavailable: with GENAI_OPS_ISA=avx1024" in text


def test_the_installed_script():
    script = sys.executable.rpartition("/")[0] + "/genai-ops"
    assert "back end cpu" in subprocess.check_output([script, "info"], text=True)


@pytest.mark.parametrize("op", CASES)
def test_bench(capsys, op):
    assert main(["bench", "--op", op, "--threads", "1", *QUICK]) == 0
    ((work, threads, _, _, ratio, peer),) = table_rows(capsys.readouterr().out)
    assert (work.removesuffix(" (warm)"), threads) == (f"{op} 2x64x96", "1")
    assert work.endswith("(warm)") or "grouped" in op
    assert float(ratio.removesuffix("×")) > 0
    assert peer in CASES[op](Shape(2, 64, 96)).peers


@pytest.mark.parametrize(
    "option",
    [
        ["--shapes", "1x2"],
        ["--shapes", "0x4x4"],
        ["--threads", "0"],
        ["--seconds", "nan"],
        ["--op", "x"],
    ],
)
def test_bench_names_a_bad_option(capsys, option):
    with pytest.raises(SystemExit, match="2"):
        main(["bench", *option])
    assert f"argument {option[0]}" in capsys.readouterr().err


def test_bench_skips_a_shape_too_large_for_memory(capsys):
    assert main(["bench", "--shapes", "1x9999999x9999999,2x64x96", "--seconds", "0"]) == 1
    out, err = capsys.readouterr()
    assert len(table_rows(out)) == 1
    assert "skipped: 1x9999999x9999999 needs about" in err


def test_a_missed_target_is_marked(capsys):
    rows = [measure.Row("w", 1, 1.0, peer, "p", target=1.5) for peer in (1.4, 1.6)]
    bench.print_table(lambda row=row: row for row in rows)
    assert [row[-1] for row in table_rows(capsys.readouterr().out)] == ["1.5× MISSED", "1.5×"]


def test_targets_that_need_no_model(monkeypatch):
    monkeypatch.setattr(targets, "_SIDE", 256)
    monkeypatch.setattr(targets, "_LEAST_RATIO_BY_M", {"Fp8Linear": {4: 1.5}})
    monkeypatch.setattr(targets, "_QUANTIZERS", ["get_fp8_per_tensor_scale"])
    monkeypatch.setattr(targets, "_EXPERTS_SHAPE", Shape(8, 32, 64))
    monkeypatch.setattr(targets, "_decoding", lambda threads: measure.Row("", threads, 1, 1, ""))
    rows = [job() for job in targets.jobs([1], seconds=0)]
    quantizer = 2.0 if rows[2].peer_name == "torch.compile" else 0.7
    assert [row.target for row in rows] == [0.75, 1.5, quantizer, 2.0, 0.25, 1.6, 1.8, 1.0]
    assert all(row.ours > 0 and row.peer > 0 for row in rows)


def test_weights_rotate_past_the_last_level_cache(monkeypatch):
    seen = set()
    monkeypatch.setattr(gemm_cases.genai_ops, "bf16bf16bf16", lambda x, w: seen.add(w.data_ptr()))
    case = gemm_cases.dense(Shape(1, 1024, 2048))
    for _ in range(timing._MOST_COPIES):
        case.ours()
    assert len(seen) * case.cold_bytes >= machine.cold_bytes()


def test_a_peer_that_fails_is_reported_and_never_named_as_the_baseline():
    def broken():
        raise RuntimeError("no such kernel")

    case = Case(list, {"broken": lambda: broken, "working": lambda: dict}, 1)
    with pytest.warns(UserWarning, match="the peer broken is left out: no such kernel"):
        row = measure.measure("op", lambda _: case, Shape(1, 1, 1), 1, 0)
    assert row.peer_name == "working"


def test_demo_without_a_network(tmp_path):
    code = "from genai_ops.cli import main; raise SystemExit(main(['demo']))"
    out = run_python(code, HF_HUB_OFFLINE="1", HF_HOME=str(tmp_path), HF_HUB_CACHE=str(tmp_path))
    assert "Running the GEMM table alone (no network" in out
    assert len(table_rows(out)) == 4


def test_demo_with_a_folder_that_is_no_model(tmp_path, capsys):
    assert main(["demo", "--model", str(tmp_path)]) == 2
    assert "does not load as a causal language model" in capsys.readouterr().err


def test_demo_with_a_truncated_checkpoint(tmp_path, capsys):
    tiny_gpt2().save_pretrained(tmp_path)
    weights = tmp_path / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-100])
    assert main(["demo", "--model", str(tmp_path)]) == 2
    assert "does not load as a causal language model" in capsys.readouterr().err


@pytest.mark.filterwarnings("ignore:quantize_model")
def test_a_model_that_stays_in_bf16_is_not_labelled_fp8():
    with pytest.raises(NotMeasured, match=r"no nn\.Linear layer to run in FP8"):
        language_model.in_both_precisions(tiny_gpt2())


def tiny_gpt2():
    config = transformers.GPT2Config(vocab_size=20, n_embd=8, n_layer=1, n_head=1)
    return transformers.GPT2LMHeadModel(config)
