"""Runs each test that takes `backend` on every back end and instruction set, native or emulated."""

import ctypes
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings

import genai_ops
from genai_ops import _core
from genai_ops._backends import LIBRARIES, Library
from support import ROOT, VARIANTS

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
    for variant in VARIANTS:
        name, library = f"cpu-{variant}", Library(native, "cpu", variant)
        if library.loaded.variant != variant:
            name, library = f"{name}-emulated", Library(emulated, "cpu", variant)
        assert library.loaded.variant == variant
        LIBRARIES[name] = library


def tested_backends():
    return [name for name in genai_ops.backends() if name != "cpu"]


def pytest_generate_tests(metafunc):
    if "backend" not in metafunc.fixturenames:
        return
    names = tested_backends()
    if metafunc.definition.get_closest_marker("best_cpu_only"):
        names = [name for name in genai_ops.backends() if not name.startswith("cpu-")]
    if metafunc.definition.get_closest_marker("host_memory"):
        names = [name for name in names if LIBRARIES[name].device_type == "cpu"]
    metafunc.parametrize("backend", names, indirect=True)


def pytest_terminal_summary(terminalreporter):
    terminalreporter.write_line("back ends: " + ", ".join(tested_backends()))


@pytest.fixture
def backend(request):
    """The tensors that the test makes are on the back end's device."""
    device = LIBRARIES[request.param].device_type
    placing = nullcontext() if device == "cpu" else torch.device(device)
    with genai_ops.use_backend(request.param), placing:
        yield request.param


@pytest.fixture(autouse=True)
def _seeded_and_restored():
    torch.manual_seed(0)
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)
