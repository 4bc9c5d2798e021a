"""Runs each test that takes `backend` on every back end and instruction set, native or emulated."""

import ctypes
import gc
import os
import zlib
from collections import Counter, defaultdict
from contextlib import ExitStack, nullcontext
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings

import genai_ops
from genai_ops import _core
from genai_ops._backends import LIBRARIES, Library
from genai_ops._libraries import SimulatedLibrary
from simulated import A100, ADA, AMPERE, HOPPER, L40S, SIMULATORS, units_run
from support import E4M3, ROOT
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

TOTALS = pytest.StashKey[Counter]()
LEFT = {}
"""For each test with exhaustive cases that this run leaves out: how many, and of how many."""


def pytest_addoption(parser):
    parser.addoption("--sanitized", choices=("native", "emulated"), help="the package's build")
    parser.addoption("--need", action="append", default=[], help="fail without this back end")
    parser.addoption("--backend", action="append", help="test only this back end")


def pytest_configure(config):
    sanitized, chosen = config.getoption("sanitized"), config.getoption("backend") or []
    if not chosen or any(name.startswith("cpu-") for name in chosen):
        add_instruction_sets(sanitized)
    for name, device in ((AMPERE, A100), (ADA, L40S)):
        LIBRARIES[name] = SimulatedLibrary(LIBRARIES[HOPPER].path, "cpu", device=device)
    excluded = [name for name in SIMULATORS if not ck_tiles(name.removeprefix("ck-sim-"))]
    for name in [name for name in config.getoption("need") if name not in excluded] + chosen:
        loaded = LIBRARIES[name].loaded if name in LIBRARIES else f"choose from {list(LIBRARIES)}"
        if isinstance(loaded, str):
            raise pytest.UsageError(f"the {name} back end is unavailable: {loaded}")


def add_instruction_sets(sanitized):
    """Each variant comes from the first library that can run it here."""
    package, emulated = LIBRARIES["cpu"].path, ROOT / "build/emulated/cpu_ops/libcpu_ops.so"
    if sanitized:
        for library in (package, Path(_core.__file__)):
            if not hasattr(ctypes.CDLL(str(library)), "__asan_init"):
                raise pytest.UsageError(f"{library} was built without the sanitizers")
        paths = {"-emulated" * (sanitized == "emulated"): package}
    elif emulated.exists():
        paths = {"": package, "-emulated": emulated}
    else:
        raise pytest.UsageError(f"{emulated} is missing; `make test` builds it")
    variants = [Library(path, "cpu", "generic").loaded.variants for path in paths.values()]
    for variant in dict.fromkeys(" ".join(variants).split()):
        for suffix, path in paths.items():
            library = Library(path, "cpu", variant)
            if getattr(library.loaded, "variant", None) == variant:
                LIBRARIES[f"cpu-{variant}{suffix}"] = library
                break
        else:
            assert sanitized == "native", f"no library can run {variant}"


def usable_backends(config):
    return config.getoption("backend") or genai_ops.backends()


def tested_backends(config):
    return [
        name for name in usable_backends(config) if name != "cpu" or config.getoption("backend")
    ]


def with_distinct_kernels(names, kinds):
    """Those that support all these kinds of op, less any that would repeat an earlier one."""
    first = {}
    for name in names:
        kernels = LIBRARIES[name].loaded.kernels
        if name in (AMPERE, ADA):  # They share the code for sm_80, but for the GEMM.
            kernels = dict.fromkeys(kernels, "sm_80") | {"gemm": name}
        if kernels.keys() >= set(kinds):
            first.setdefault(tuple(kernels[kind] for kind in kinds), name)
    return list(first.values())


def pytest_generate_tests(metafunc):
    if "simulator" in metafunc.fixturenames:
        names = [name for name in usable_backends(metafunc.config) if name in SIMULATORS]
        metafunc.parametrize("simulator", names, indirect=True)
    if "backend" not in metafunc.fixturenames:
        return
    names, marker = tested_backends(metafunc.config), metafunc.definition.get_closest_marker
    if marker("best_cpu_only"):
        names = [name for name in usable_backends(metafunc.config) if not name.startswith("cpu-")]
    if marker("cpu_only"):
        names = [name for name in names if name.startswith("cpu")]
    if marker("host_memory"):
        names = [name for name in names if LIBRARIES[name].device_type == "cpu"]
    if marker("kernels"):
        names = with_distinct_kernels(names, marker("kernels").args)
    metafunc.parametrize("backend", names, indirect=True)


def take_turns(name, items):
    """Keeps each case of a test on one back end, or on two if the cases are few."""
    cases = defaultdict(list)
    for item in items:
        cases[item.callspec.params["backend"]].append(item)
    first = zlib.crc32(name.encode())  # So that no back end is always first.
    for turn, own in enumerate(cases.values()):
        period = len(cases) // 2 if 2 * len(own) <= len(cases) else len(cases)
        for index, item in enumerate(own):
            if (first + index - turn) % period:
                item.add_marker("exhaustive")


def function_of(item):
    return item.nodeid.partition("[")[0]


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    config.stash[TOTALS] = Counter(map(function_of, items))
    sanitized, tests = config.getoption("sanitized"), defaultdict(list)
    for item in () if config.getoption("backend") else items:
        has_backend = hasattr(item, "callspec") and "backend" in item.callspec.params
        if sanitized and item.get_closest_marker("slow_when_sanitized"):
            item.add_marker("exhaustive")
        elif has_backend and (sanitized or item.get_closest_marker("in_turn")):
            tests[function_of(item)].append(item)
    for name, cases in tests.items():
        take_turns(name, cases)


def pytest_collection_finish():
    gc.collect()
    gc.freeze()  # Otherwise each later collection spends half a second on the tests' own objects.


def pytest_deselected(items):
    exhaustive = [item for item in items if item.get_closest_marker("exhaustive")]
    for name, count in Counter(map(function_of, exhaustive)).items():
        LEFT[name] = count, items[0].config.stash[TOTALS][name]


def pytest_sessionfinish(session):
    getattr(session.config, "workeroutput", {})["left"] = LEFT


@pytest.hookimpl(optionalhook=True)
def pytest_testnodedown(node):
    LEFT.update(getattr(node, "workeroutput", {}).get("left", {}))


def pytest_terminal_summary(terminalreporter, config):
    for test, (left, total) in LEFT.items():
        terminalreporter.write_line(f"left to make test-all: {test}, {left} of {total} cases")
    terminalreporter.write_line("back ends: " + ", ".join(tested_backends(config)))


@pytest.fixture
def backend(request):
    """The tensors that the test makes are on the back end's device."""
    device = LIBRARIES[request.param].device_type
    placing = nullcontext() if device == "cpu" else torch.device(device)
    with genai_ops.use_backend(request.param), placing:
        is_own = genai_ops.default_fp8(device) == E4M3
        needs_asking = not is_own and request.node.get_closest_marker("e4m3fn")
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
    nvidia = {"sm_90a": HOPPER, "sm_80": AMPERE, "sm_89": ADA}
    with ExitStack() as stack:

        def switch(architecture):
            name = nvidia.get(architecture, f"ck-sim-{architecture}")
            if isinstance(LIBRARIES[name].loaded, str):
                pytest.skip(LIBRARIES[name].loaded)
            stack.enter_context(genai_ops.use_backend(name))
            return name

        yield switch


@pytest.fixture
def nvidia(simulated_as, monkeypatch):
    """Switches to one of the NVIDIA simulator's devices, with no launches on record."""

    def switch(device):
        monkeypatch.setattr(LIBRARIES[HOPPER], "device", device)
        units_run(simulated_as("sm_90a"))
        return HOPPER

    return switch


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
