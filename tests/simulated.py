"""What the tests know about the simulated back ends."""

import ctypes
from contextlib import contextmanager
from typing import NamedTuple

from genai_ops._backends import LIBRARIES
from support import ROOT

BUILD = ROOT / "build/package"
SIMULATORS = ("ck-sim-gfx942", "ck-sim-gfx950")
WAVE32 = "sim-wave32"
"""gpu_ops/ alone, at NVIDIA's wave width: what a GPU without Hopper's instructions runs."""
HOPPER = "sim-sm90"
"""The same under cutlass_ops/, whose kernels tests/native/walk.h stands in for."""
WITHOUT_GEMM = ("quantize", "activation", "tbe", "bucketize", "ne_gate")
"""Parts of the names of test files. HOPPER would only repeat WAVE32 on them."""
SAME_AS_AN_EARLIER_SET = ("avx2-zen", "avx512-vnni", "amx")
"""Outside the GEMMs."""

# These tests spell out e4m3fn's values, so gfx942 is asked for that format, and not its own.
WRITTEN_FOR_E4M3FN = {
    "test_a_worked_example",
    "test_worked_examples",
    "test_output_device",
    "test_stochastic_rounding_is_unbiased",
    "test_the_order_of_grouped_scales",
    "test_a_tensor_of_no_dimensions",
    "test_the_largest_magnitude_is_found_anywhere_in_a_long_row",
    "test_from_float",
    "test_overflow_at_a_fixed_scale_saturates",
    "test_overflow_under_a_cap_saturates",
}


class Launch(NamedTuple):
    unit: str
    device: int
    stream: int


def take_launches(backend):
    """What a simulated back end has launched since the last call."""
    take = ctypes.CDLL(str(LIBRARIES[backend].path)).genai_ops_sim_take_launches
    take.restype = ctypes.c_char_p
    rows = map(str.split, take().decode().splitlines())
    return {Launch(unit, int(device), int(stream)) for unit, device, stream in rows}


@contextmanager
def only_recording(backend):
    """Kernels are chosen, checked and listed, but not run. The list starts empty."""
    skip = ctypes.CDLL(str(LIBRARIES[backend].path)).genai_ops_sim_skip_kernels
    take_launches(backend)
    skip(True)
    try:
        yield
    finally:
        skip(False)


def units_run(backend):
    return {launch.unit for launch in take_launches(backend)}
