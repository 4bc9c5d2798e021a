"""Forces each tile on a problem larger than the device, for `make gpu-check` and `make test-amd`.

The other suites' problems are too small to select the prefill tiles. A GPU does not say which
kernel it ran, so the simulators show that these same problems launch the tile that was asked for.
"""

import pytest
import torch

import genai_ops
from genai_ops._backends import LIBRARIES, use_kernel
from gpu.problems import (
    HOPPER_ROWS,
    ROWS,
    check_family,
    ck_tiles,
    cutlass_tiles,
    forms_of,
    larger_than_the_device,
    row_id,
)
from simulated import only_recording, units_run
from tools.architectures import architectures

CASES = [*ROWS, *HOPPER_ROWS]
TILES = [case.values for case in CASES]
UNITS = {name: row.units for name, row in architectures().items()}
SIMULATED_UNITS = 3


def the_gpu():
    """Its back end, its architecture and its count of units."""
    gpu = torch.cuda.get_device_properties(torch.cuda.current_device())
    if torch.version.hip:
        return "ck", gpu.gcnArchName.partition(":")[0], gpu.multi_processor_count
    is_hopper = (gpu.major, gpu.minor) == (9, 0)
    return "cutlass", "sm_90a" if is_hopper else "portable", gpu.multi_processor_count


if torch.cuda.is_available():
    BACKEND, ARCHITECTURE, GPU_UNITS = the_gpu()
    OWN = [(row, row.name) for architecture, row in TILES if architecture == ARCHITECTURE]
    OWN += [(row, f"{name}_split2") for row, name in OWN if row.tile[0] <= 64]
    OWN += [
        (row, f"portable_{tile}")
        for row in {row.family: row for row in cutlass_tiles() if BACKEND == "cutlass"}.values()
        for tile in ("16x32", "64x128", "128x128")
    ]

    @pytest.mark.parametrize(("row", "kernel"), OWN, ids=row_id)
    def test_on_this_gpu(row, kernel):
        with genai_ops.use_backend(BACKEND), torch.device("cuda"), use_kernel(kernel):
            assert kernel in LIBRARIES[BACKEND].loaded.choices.split()
            for form in forms_of(row):
                check_family(form, *larger_than_the_device(row, GPU_UNITS))

else:

    @pytest.mark.parametrize(("architecture", "row"), CASES, ids=row_id)
    def test_a_real_devices_problem_launches_the_tile(simulated_as, architecture, row):
        backend, (m, n, k) = (
            simulated_as(architecture),
            larger_than_the_device(row, UNITS[architecture]),
        )
        assert (m // row.tile[0]) * (n // row.tile[1]) > 2 * UNITS[architecture]
        launched = []

        def launch(op, *arguments, **_):
            getattr(genai_ops, op)(*arguments)
            launched.append(row.name in units_run(backend))

        with only_recording(backend), use_kernel(row.name):
            check_family(row.family, m, n, k, check_op=launch)
        assert any(launched)

    @pytest.mark.parametrize("architecture", architectures("ck"))
    def test_such_a_problem_is_exact_in_the_simulator(simulated_as, architecture):
        backend = simulated_as(architecture)
        row = next(row for row in ck_tiles(architecture) if row.family == "rowwise")
        with use_kernel(row.name):
            check_family("rowwise_grouped", *larger_than_the_device(row, SIMULATED_UNITS))
        assert row.name in units_run(backend)
