"""Every launch shape of the quantize and pointwise kernels gives the reference's bits."""

import pytest
import torch

import genai_ops
from genai_ops._backends import LIBRARIES, use_kernel
from simulated import HOPPER, units_run
from support import FLOATS, FP8, all_codes, check_op, name_of, scales
from tools.tables import launch_shapes

TABLES = {"ck-sim-gfx942": "gfx942", "ck-sim-gfx950": "gfx950", HOPPER: "sm_90a"}
SHAPES = [(backend, row.name) for backend, table in TABLES.items() for row in launch_shapes(table)]


@pytest.fixture(params=SHAPES, ids="-".join)
def check(request):
    """As check_op, on one launch shape."""
    backend, name = request.param
    if isinstance(LIBRARIES[backend].loaded, str):
        pytest.skip(LIBRARIES[backend].loaded)

    def check_with_the_shape(op, *arguments, **options):
        units_run(backend)
        result = check_op(op, *arguments, stored=["guarded"], **options)
        assert name in units_run(backend)
        return result

    with genai_ops.use_backend(backend), use_kernel(name):
        yield check_with_the_shape


@pytest.mark.parametrize("dtype", FLOATS, ids=name_of)
@pytest.mark.parametrize("size", [(37, 8), (21, 264), (5, 1544), (3, 16_392)], ids=name_of)
def test_every_op(check, dtype, size):
    """Teams of one lane, of part of a wave, of some waves, and of a block that reads twice."""
    x, up = (torch.randn(2, *size) * scales(size[0], 1) * 3).to(dtype)
    x[1, -1], x[2, 0], x[0, 1] = torch.nan, torch.inf, -0.0
    finite, cap, two = x.nan_to_num(1, 2, 3), torch.tensor(2.5), torch.tensor([2])

    for values in (x, finite):
        check("dequantize_fp8_row", *check("quantize_fp8_row", values))
        check("quantize_fp8_row", values, cap, two, align_rows_to=48)
        check("quantize_fp8_per_row", values, output_dtype=torch.float8_e5m2)
        check("dequantize_fp8_block", *check("quantize_fp8_block", values, 16, 128), 16, 128)
        check("quantize_fp8_group", values, m_sizes=two)
        check("quantize_fp8_per_col", values)
        check("quantize_fp8_per_tensor", values)
        check("quantize_fp8_per_tensor", values, two - 1, cap)
        check("silu_mul", values, up, two)
        check("silu_mul_quant", values, up)


@pytest.mark.parametrize("fp8", FP8, ids=name_of)
def test_both_sides_of_every_tie(check, fp8):
    values = all_codes(fp8).float()
    values = values[values.isfinite()].unique()
    ties = (values[1:] + values[:-1]) / 2
    x = torch.cat([values, ties, ties.nextafter(values[1:]), ties.nextafter(values[:-1])])
    x = torch.nn.functional.pad(x, (0, -len(x) % 16)) * torch.cat([torch.ones(1, 1), scales(99, 1)])
    with genai_ops.use_fp8(fp8):
        check("quantize_fp8_row", x)
        check("quantize_fp8_group", x, x.shape[1])


def test_gfx950_has_the_shape_that_amd_measured():
    rows = [(r.elements, r.waves, r.stages, r.waves_per_eu) for r in launch_shapes("gfx950")]
    assert rows[0] == (2048, 8, 2, 1)
