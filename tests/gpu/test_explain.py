"""`explain` tells what a call launches, and the selector follows the device."""

import pytest
import torch
from torch.utils._pytree import tree_map_only

import genai_ops
from genai_ops import explain
from genai_ops.cli import main
from genai_ops.explaining import calls, mixed_calls
from genai_ops.nn import ALL_RECIPES
from genai_ops.runtime.backends import LIBRARIES
from gpu.problems import LAYERS_OF_8_BITS, architecture_of
from simulated import last_blocks, only_recording, units_run
from support import BF16, table_rows

GPUS = ("gfx942", "gfx950", "sm_90a", "sm_80", "sm_89")
LAYERS = dict(zip(ALL_RECIPES, calls.LAYERS, strict=True))


def fitted(op, shape):
    """The 4-bit and MX ops need whole blocks."""
    is_mixed = op in mixed_calls.OPS or op in calls.LAYERS.keys() - LAYERS_OF_8_BITS.keys()
    if op.startswith("fused_moe"):
        return shape[0], *(size - size % 32 for size in shape[1:])
    return (*shape[:2], shape[2] - shape[2] % 32) if is_mixed else shape


@pytest.fixture(params=[*GPUS, "cpu", "generic", "amx"])
def arch(request, simulated_as):
    if request.param in GPUS:
        simulated_as(request.param)  # It skips what was not built.
    return request.param


@pytest.mark.parametrize("shape", [(1, 4096, 4096), (77, 1001, 333), (2**16, 2**17, 8192)], ids=str)
def test_every_op_on_every_architecture(arch, shape):
    for op in calls.names():
        found = explain(op, fitted(op, shape), arch)
        assert found.kernel in found.steps
        is_a_gpus_moe = op.startswith("fused_moe") and found.kernel != "moe"
        assert found.copies < found.launches == len(found.steps)
        if op.startswith(("f8", "bf16", "i8", "f4", "mx8")) or op in calls.LAYERS or is_a_gpus_moe:
            assert min(*found.tile, found.blocks, found.split_k) >= 1
        else:
            assert found.tile is None


@pytest.mark.parametrize("shape", [(1, 512, 1024), (300, 1001, 520)], ids=str)
@pytest.mark.parametrize("op", [*calls.LAYERS, "i8i8bf16", "f8f8bf16_blockwise", "bf16bf16bf16"])
def test_it_agrees_with_the_simulator(simulator, op, shape):
    shape = fitted(op, shape)
    found, library = explain(op, shape, architecture_of(simulator)), LIBRARIES[simulator]
    function, arguments = calls.usual_call(op, calls.Sizes(*shape, 8), library.loaded)
    arguments = tree_map_only(torch.Tensor, lambda t: torch.empty_like(t, device="cpu"), arguments)
    with only_recording(simulator):
        function(**arguments)
    units = units_run(simulator)
    assert found.kernel in units
    assert bool(units & {"copies", "widen"}) == (found.copies > 0)
    assert last_blocks(simulator, found.kernel) == found.blocks


def test_it_runs_nothing(simulator):
    units_run(simulator)
    explain("f8f8bf16_rowwise_grouped_stacked", (64, 64, 60), architecture_of(simulator))
    assert units_run(simulator) == set()


@pytest.mark.parametrize("recipe", ALL_RECIPES)
@pytest.mark.parametrize("arch", GPUS, indirect=True)
def test_an_fp32_result_costs_no_launch(arch, recipe):
    for m in (1, 512):
        found = [
            explain(LAYERS[recipe], (m, 4096, 4096), arch, input=torch.empty(m, 4096, dtype=dtype))
            for dtype in (BF16, torch.float32)
        ]
        assert found[0].steps == found[1].steps
        assert found[1].steps.count(found[1].kernel) == 1


def test_copies_split_k_and_warnings(simulated_as):
    simulated_as("sm_90a"), simulated_as("gfx942")
    ragged = explain(genai_ops.f8f8bf16_rowwise, (8, 2048, 1001), "gfx942")
    assert (ragged.steps[:2], ragged.copies, ragged.launches) == (("copy x", "copy w"), 2, 3)
    assert "K is not a multiple of 16" in ragged.warnings[0]
    split = explain("i8i8bf16", (4, 64, 1520), "sm_80", split_k=3)
    assert (split.steps, split.split_k) == (("decode",), 3)


def test_the_cpus_kernels():
    assert [explain("Fp8Linear", (m, 4096, 4096), "avx2").kernel for m in (1, 64)] == [
        "dot",
        "tile",
    ]
    assert explain("Fp8Linear", (16, 4096, 4096), "amx").kernel == "stream"
    assert explain("Fp8Linear", (1, 64, 64), "avx512bf16-zen").steps == ("panel",)
    assert explain("Fp8Linear-tensorwise", (1, 64, 64), "avx512").steps == ("quantize", "dot")
    int8 = [explain("QuantizedLinear-int8", (m, 4096, 4096), "amx").kernel for m in (4, 5)]
    assert int8 == ["panel", "panel in bands"]


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        (("matmul", (1, 1, 1)), {}, "op is 'matmul', but must be one of Fp8Linear"),
        (("silu_mul", (1, 1)), {}, r"shape is \(1, 1\), but must be \(M, N, K\)"),
        (("silu_mul", (1, 0, 1)), {}, "N is 0, but must be from 1"),
        (("silu_mul", (1.5, 1, 1)), {}, "M is 1.5, but must be an integer"),
        (("silu_mul", (2**26, 2**26, 1)), {}, r"a matrix may have 2\^38 elements"),
        (
            ("silu_mul", (1, 1, 1), "gfx90a"),
            {},
            "arch is 'gfx90a', but must be one of cpu, generic",
        ),
        (("silu_mul", (1, 1, 1), "sm_75"), {}, "sm_75"),
        (("silu_mul", (1, 1, 1)), {"units": 0}, "units is 0"),
        (("f8f8bf16_rowwise", (1, 4, 1)), {"bias": torch.ones(3)}, r"bias has shape \[3\]"),
    ],
)
def test_bad_arguments(arguments, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        explain(*arguments, **options)


def test_the_command(capsys):
    shapes = "--shapes=1x4096x4096,512x4096x4096"
    assert main(["explain", "--op=f8f8bf16_rowwise,silu_mul", shapes, "--arch=avx512"]) == 0
    rows = table_rows(capsys.readouterr().out)
    assert [row[2] for row in rows] == ["dot", "tile", "silu_mul", "silu_mul"]
    assert main(["explain", shapes, "--arch=gfx0"]) == 2
    assert "arch is 'gfx0'" in capsys.readouterr().err
