"""Two processes on loopback give one process's results."""

import copy
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from genai_ops import quantize_model, save_model
from models import tiny, tiny_moe
from support import on_two_ranks, run_script

SCRIPT = Path(__file__).with_name("ranks.py")


def test_every_recipe_and_layout():
    assert on_two_ranks(SCRIPT).count("done") == 2


def test_a_models_own_plan(tmp_path):
    sizes = {"hidden_size": 256, "intermediate_size": 512, "attention_bias": True}
    for family, options in {"Llama": sizes, "Phi3": {"pad_token_id": 0}, "Qwen3Moe": {}}.items():
        floats = tiny(family, tie_word_embeddings=family == "Llama", **options)
        for name, bias in floats.named_parameters():
            bias.data += 0.1 * name.endswith("bias")
        floats.save_pretrained(tmp_path / family)
        for recipe in ("rowwise", "groupwise", "int4") if family == "Llama" else ("rowwise",):
            save_model(
                quantize_model(copy.deepcopy(floats), recipe), tmp_path / f"{family}-{recipe}"
            )
    assert on_two_ranks(SCRIPT.with_name("own_plan.py"), tmp_path).count("done") == 2


@pytest.mark.parametrize("ranks", [2, pytest.param(4, marks=pytest.mark.slow)])
def test_expert_parallelism(tmp_path, ranks):
    """Without torchrun, which would itself stop the others when rank 1 dies."""
    for family, recipe in (("GptOss", "mxfp4"), ("Qwen3Moe", "rowwise"), ("Llama4", None)):
        (floats := tiny_moe(family)).save_pretrained(tmp_path / family)
        if recipe:
            skip = ["lm_head", *["self_attn"] * (family == "GptOss")]
            save_model(quantize_model(floats, recipe, skip), tmp_path / f"{family}-{recipe}")

    def run(rank):
        place = dict.fromkeys(("RANK", "LOCAL_RANK"), str(rank)) | {"WORLD_SIZE": str(ranks)}
        script = SCRIPT.with_name("expert_ranks.py")
        return run_script(script, tmp_path, GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1", **place)

    with ThreadPoolExecutor(ranks) as pool:
        assert "".join(pool.map(run, range(ranks))).count("done") == ranks - 1


@pytest.mark.slow
@pytest.mark.exhaustive
def test_a_real_model():
    assert on_two_ranks(SCRIPT, "HuggingFaceTB/SmolLM2-135M-Instruct").count("done") == 2
