"""On a GPU, routing clamps a bad count and skips a bad index. Either sets the flag."""

import re

import pytest
import torch

import genai_ops
from samples import sample, tensors_in
from simulated import HOPPER, SIMULATORS
from support import assert_same, guarded

HUGE = 2**63 - 1
# The argument, bad values, and the changes to the sample that give the same result.
VALID = "valid_token_count"
CASES = [
    ("index_shuffling", VALID, [HUGE], {VALID: [3]}),
    ("gather_scale_dense_tokens", VALID, [-1], {VALID: [0]}),
    ("gather_scale_dense_tokens", "token_indices", [2, 0, 2**32, 1], {VALID: [2]}),
    ("gather_scale_quant_dense_tokens", "expert_indices", [0, -1, 4, 3], {VALID: [1]}),
    ("scatter_add_dense_tokens", VALID, [5], {VALID: [4]}),
    ("scatter_add_dense_tokens", "token_indices", [2, -HUGE, 3, 1], {VALID: [1]}),
    ("scatter_add_padded_tokens", "token_counts", [-1, HUGE], {"token_counts": [0, 4]}),
    ("scatter_add_padded_tokens", "token_indices", [2, 0, 2**32, 1], {"token_counts": [1, 1]}),
    ("combine_shuffling", "token_counts", [[-1, 3], [HUGE, 1]], {"token_counts": [[0, 3], [1, 0]]}),
    ("split_shuffling", "token_counts", [[HUGE, HUGE]], {"token_counts": [[4, 0]]}),
]


@pytest.fixture(params=[*SIMULATORS, HOPPER])
def gpu(request, simulated_as, counts_hidden):
    simulated_as("sm_90a" if request.param == HOPPER else request.param.removeprefix("ck-sim-"))


def call(module, op, changes):
    """The results, or else the tensor that was written."""
    torch.manual_seed(0)
    arguments = sample(op) | {name: torch.tensor(values) for name, values in changes.items()}
    placed = {k: guarded(v) if tensors_in(v) else v for k, v in arguments.items()}
    return tensors_in(getattr(module, op)(**placed)) or placed["out_tokens"]


@pytest.mark.parametrize(("op", "name", "bad", "same"), CASES)
def test_it_is_flagged_and_raised_in_debug_mode(gpu, op, name, bad, same):
    expected = call(genai_ops.reference, op, same)
    assert_same(call(genai_ops, op, same), expected)
    assert not genai_ops.counts_were_clamped("cpu")
    assert_same(call(genai_ops, op, {name: bad}), expected)
    assert genai_ops.counts_were_clamped("cpu")
    with genai_ops.use_backend("cpu"), pytest.raises(ValueError, match=name) as on_the_cpu:
        call(genai_ops, op, {name: bad})
    message = f"^{re.escape(str(on_the_cpu.value))}$"
    with genai_ops.debug_mode(), pytest.raises(ValueError, match=message):
        call(genai_ops, op, {name: bad})


def test_a_scatter_sorts_in_few_passes(simulated_as):
    simulated_as("gfx942")
    steps = genai_ops.explain("scatter_add_dense_tokens", (100_000, 1, 64), "gfx942").steps
    assert steps == ("list moves", *["sort moves"] * 3, "add rows")
