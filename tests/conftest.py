"""Runs each test that takes `backend` on every instruction set, native or emulated."""

import ctypes
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings

import genai_ops
from genai_ops import _core
from genai_ops._backends import LIBRARIES, Library
from support import INSTRUCTION_SETS, ROOT

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=40,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--sanitized", action="store_true", help="run on `make test-sanitize`'s build")


def pytest_configure(config):
    sanitized = config.getoption("sanitized")
    native = LIBRARIES["cpu"].path
    emulated = ROOT / "build" / ("sanitize" if sanitized else "") / "emulated/cpu_ops/libcpu_ops.so"
    if not emulated.exists():
        raise pytest.UsageError(f"{emulated} is missing; `make test` builds it")
    if sanitized:
        for library in (native, emulated, Path(_core.__file__)):
            if not hasattr(ctypes.CDLL(str(library)), "__asan_init"):
                raise pytest.UsageError(f"{library} was built without the sanitizers")
    for isa in INSTRUCTION_SETS:
        candidate = Library(native, "cpu", isa)
        if candidate.loaded.target_name == isa:
            LIBRARIES[f"cpu-{isa}"] = candidate
        # Emulating what this CPU has as well keeps the emulation itself checked against hardware.
        if isa != "generic":
            LIBRARIES[f"cpu-{isa}-emulated"] = Library(emulated, "cpu", isa)
            assert LIBRARIES[f"cpu-{isa}-emulated"].loaded.target_name == isa


def tested_backends():
    return [name for name in LIBRARIES if name != "cpu"]


def pytest_generate_tests(metafunc):
    if "backend" in metafunc.fixturenames:
        metafunc.parametrize("backend", tested_backends(), indirect=True)


def pytest_terminal_summary(terminalreporter):
    terminalreporter.write_line("back ends: " + ", ".join(tested_backends()))


@pytest.fixture
def backend(request):
    with genai_ops.use_backend(request.param):
        yield request.param


@pytest.fixture(autouse=True)
def _seeded_and_restored():
    torch.manual_seed(0)
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)
