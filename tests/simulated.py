"""What the tests know about the simulated back ends."""

import ctypes
from contextlib import contextmanager
from typing import NamedTuple

from genai_ops._backends import LIBRARIES
from support import ROOT
from tools.architectures import architectures

BUILD = ROOT / "build/package"
SIMULATORS = tuple(f"ck-sim-{name}" for name in architectures("ck"))
HOPPER, AMPERE, ADA = "cutlass-sim-sm90", "cutlass-sim-sm80", "cutlass-sim-sm89"
"""Only the tests name the last two, which are other devices of the first's library."""
H100, A100, B200, L40S, SMALL_H100, T4 = range(6)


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


def last_blocks(backend, unit):
    return ctypes.CDLL(str(LIBRARIES[backend].path)).genai_ops_sim_last_blocks(unit.encode())


def units_run(backend):
    return {launch.unit for launch in take_launches(backend)}
