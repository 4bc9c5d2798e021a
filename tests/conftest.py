"""Runs each test that takes `backend` on every back end and instruction set, native or emulated."""

import ctypes
import os
from contextlib import ExitStack, nullcontext
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings

import genai_ops
from genai_ops import _core
from genai_ops._backends import LIBRARIES, Library
from genai_ops._libraries import FOLDER, GPU_FOLDER, SimulatedLibrary
from simulated import (
    BUILD,
    HOPPER,
    SAME_AS_AN_EARLIER_SET,
    SIMULATORS,
    WAVE32,
    WITHOUT_GEMM,
    WRITTEN_FOR_E4M3FN,
)
from support import E4M3, ROOT, VARIANTS
from tools.tables import ck_tiles

os.environ["GENAI_OPS_TUNING_CACHE"] = str(ROOT / "build/no-tuning-cache")  # Not the user's.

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
    parser.addoption("--need", action="append", default=[], help="fail without this back end")
    parser.addoption("--backend", action="append", help="test only this back end")


def pytest_configure(config):
    sanitized, chosen = config.getoption("sanitized"), config.getoption("backend") or []
    if not chosen or any(name.startswith("cpu-") for name in chosen):
        add_instruction_sets(sanitized)
    for name in () if sanitized else (WAVE32, HOPPER):
        folder = BUILD / "tests/native" if GPU_FOLDER == FOLDER else GPU_FOLDER
        LIBRARIES[name] = SimulatedLibrary(folder / f"lib{name.replace('-', '_')}.so", "cpu")
    excluded = [name for name in SIMULATORS if not ck_tiles(name.removeprefix("ck-sim-"))]
    for name in [name for name in config.getoption("need") if name not in excluded] + chosen:
        loaded = LIBRARIES[name].loaded if name in LIBRARIES else f"choose from {list(LIBRARIES)}"
        if isinstance(loaded, str):
            raise pytest.UsageError(f"the {name} back end is unavailable: {loaded}")


def add_instruction_sets(sanitized):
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


def usable_backends(config):
    return config.getoption("backend") or genai_ops.backends()


def tested_backends(config):
    return [
        name for name in usable_backends(config) if name != "cpu" or config.getoption("backend")
    ]


def pytest_generate_tests(metafunc):
    if "simulator" in metafunc.fixturenames:
        names = [name for name in usable_backends(metafunc.config) if name in SIMULATORS]
        metafunc.parametrize("simulator", names, indirect=True)
    if "backend" not in metafunc.fixturenames:
        return
    names = tested_backends(metafunc.config)
    if metafunc.definition.get_closest_marker("best_cpu_only"):
        names = [name for name in usable_backends(metafunc.config) if not name.startswith("cpu-")]
    if any(part in metafunc.definition.path.name for part in WITHOUT_GEMM):
        repeats = [HOPPER, *(f"cpu-{name}" for name in SAME_AS_AN_EARLIER_SET)]
        names = [name for name in names if name.removesuffix("-emulated") not in repeats] or names
    if metafunc.definition.get_closest_marker("host_memory"):
        names = [name for name in names if LIBRARIES[name].device_type == "cpu"]
    metafunc.parametrize("backend", names, indirect=True)


def pytest_terminal_summary(terminalreporter, config):
    terminalreporter.write_line("back ends: " + ", ".join(tested_backends(config)))


@pytest.fixture
def backend(request):
    """The tensors that the test makes are on the back end's device."""
    device = LIBRARIES[request.param].device_type
    placing = nullcontext() if device == "cpu" else torch.device(device)
    with genai_ops.use_backend(request.param), placing:
        is_own = genai_ops.default_fp8(device) == E4M3
        needs_asking = not is_own and request.node.originalname in WRITTEN_FOR_E4M3FN
        with genai_ops.use_fp8(E4M3) if needs_asking else nullcontext():
            yield request.param


@pytest.fixture
def simulator(request):
    """As `backend`, for each simulated CK back end. The test is skipped if none is built."""
    with genai_ops.use_backend(request.param):
        yield request.param


@pytest.fixture
def simulated_as():
    """Switches to an architecture's simulator. Under --need, a missing one has failed the run."""
    with ExitStack() as stack:

        def switch(architecture):
            name = {"sm_90a": HOPPER, "wave32": WAVE32}.get(architecture, f"ck-sim-{architecture}")
            if isinstance(LIBRARIES[name].loaded, str):
                pytest.skip(LIBRARIES[name].loaded)
            stack.enter_context(genai_ops.use_backend(name))
            return name

        yield switch


@pytest.fixture
def counts_hidden(monkeypatch):
    """As on a GPU, the core may not look at a simulator's counts, although they are on the host."""
    for name, library in LIBRARIES.items():
        if isinstance(library, SimulatedLibrary) and not isinstance(library.loaded, str):
            monkeypatch.setattr(library, "hides_counts", True)
            with genai_ops.use_backend(name):
                genai_ops.counts_were_clamped("cpu")  # An earlier test may have set the flag.


@pytest.fixture(autouse=True)
def _seeded_and_restored():
    torch.manual_seed(0)
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)
