"""On a GPU, bad sizes are clamped and flagged, and debug mode raises what a CPU would."""

import re

import pytest
import torch

import genai_ops
from genai_ops import reference
from samples import sample, tensors_in
from support import assert_same, guarded, run_python

HUGE = 2**63 - 1
# Bad values, and what they are clamped to. Each sample has three rows.
SIZES = [([-1, 2], [0, 2]), ([4, -1], [3, 0]), ([2, 2], [2, 1]), ([HUGE, HUGE], [3, 0])]
ENDS = [([-1, 2], [0, 2]), ([2, 1], [2, 2]), ([1, 9], [1, 3]), ([-HUGE, HUGE], [0, 3])]
COUNTS = [([-1, 2], [0, 2]), ([1, 4], [1, 3])]
COUNT = [([-1], [0]), ([HUGE], [3])]
OPS = [
    ("f8f8bf16_rowwise_grouped_stacked", "M_sizes", SIZES),
    ("f8f8bf16_groupwise_grouped", "M_sizes", SIZES),
    ("bf16bf16bf16_grouped_stacked", "M_sizes", SIZES),
    ("bf16bf16bf16_grouped_wgrad", "M_sizes", SIZES),
    ("quantize_fp8_group", "m_sizes", SIZES),
    ("f8f8bf16_rowwise_grouped_mm", "offsets", ENDS),
    ("f8f8bf16_rowwise_grouped_dynamic", "zero_start_index_M", COUNTS),
    ("bf16bf16bf16_grouped_dynamic", "zero_start_index_M", COUNTS),
    ("quantize_fp8_row", "zero_start_index_M", COUNT),
    ("quantize_fp8_per_tensor", "bs", COUNT),
    ("silu_mul", "valid_token_count", COUNT),
    ("silu_mul_quant", "valid_token_count", COUNT),
]
every_op = pytest.mark.parametrize(("op", "name", "cases"), OPS, ids=[op for op, *_ in OPS])


def call(module, op, name, values, at_end=True):
    torch.manual_seed(0)
    arguments = sample(op) | {name: torch.tensor(values)}
    placed = {k: guarded(v, at_end) if tensors_in(v) else v for k, v in arguments.items()}
    return getattr(module, op)(**placed)


@every_op
@pytest.mark.usefixtures("counts_hidden")
def test_bad_counts_are_clamped_and_flagged(simulator, op, name, cases):
    for bad, clamped in cases:
        expected = call(reference, op, name, clamped)
        assert_same(call(genai_ops, op, name, clamped), expected)
        assert not genai_ops.counts_were_clamped("cpu")
        for at_end in (True, False):
            assert_same(call(genai_ops, op, name, bad, at_end), expected)
            assert genai_ops.counts_were_clamped("cpu")


@every_op
@pytest.mark.usefixtures("counts_hidden")
def test_debug_mode_raises_the_cpus_error(simulator, op, name, cases):
    for bad, clamped in cases:
        with genai_ops.use_backend("cpu"), pytest.raises(ValueError, match=name) as on_the_cpu:
            call(genai_ops, op, name, bad)
        call(genai_ops, op, name, bad)  # Its flag must not be laid at the next call's door.
        with genai_ops.debug_mode():
            call(genai_ops, op, name, clamped)
            with pytest.raises(ValueError, match=f"^{re.escape(str(on_the_cpu.value))}$"):
                call(genai_ops, op, name, bad)


def test_the_environment_turns_debug_mode_on():
    code = "from genai_ops._backends import _settings; print(_settings.get().debug)"
    assert run_python(code, GENAI_OPS_DEBUG="1") == "True\n"


def test_a_cpu_never_clamps():
    assert not genai_ops.counts_were_clamped("cpu")
