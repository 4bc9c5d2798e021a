"""Builds for this machine's NVIDIA GPU, and runs the tests and benchmarks there, step by step.

It uses the packages of the Python that runs it, and no network. Each step ends within 8 minutes,
and the results file is rewritten every few seconds.
"""

import argparse
import importlib.machinery
import importlib.util
import json
import os
import re
import runpy
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from tools import junit, sources
from tools.rows import ROOT, read_toml

# The package is not built yet, so this one module is loaded by its path.
_ATOMIC = ROOT / "python/genai_ops/runtime/atomic.py"
write_atomically = runpy.run_path(str(_ATOMIC))["write_atomically"]

FORMAT = "genai-ops gpu-check"
_GEMM_TESTS = [f"tests/contract/test_{name}.py" for name in ("gemm", "scaled_gemm", "grouped")]
TESTS = {
    "tiles": ["tests/gpu/test_every_tile.py"],
    "gemms": _GEMM_TESTS,
    "ops": ["tests/contract", *(f"--ignore={path}" for path in _GEMM_TESTS)],
    "regression": ["tests/regression"],
}
STEPS = ("build", "tiles", "bench", "gemms", "ops", "regression")
STEP_SECONDS, _SECONDS_TO_STOP, _SECONDS_BETWEEN_SAVES = 440, 20, 3
_ARCHITECTURE = "import torch; print('sm_%d%d' % torch.cuda.get_device_capability())"
_GPU_FILES = ("libcutlass_ops.so", "build.json")
_HOST_FILES = ("libcpu_ops.so", "libgenai_ops.so")


def _has_this_pythons_core(libraries: Path | None) -> bool:
    if libraries is None or not all((libraries / name).is_file() for name in _HOST_FILES):
        return False
    if (libraries / f"_core{importlib.machinery.EXTENSION_SUFFIXES[0]}").is_file():
        return True
    has_its_backend = importlib.util.find_spec("nanobind_backend") is not None
    return has_its_backend and (libraries / "_core.abi3.so").is_file()


def missing(options: argparse.Namespace) -> list[str]:
    libraries, builds = options.libraries, "build" in options.steps
    compiles = builds and not _has_this_pythons_core(libraries)
    modules = ["torch", "rich", "mpmath", "packaging", *["nanobind"] * compiles]
    modules += ["pytest", "hypothesis"] * bool(TESTS.keys() & options.steps)
    found = [f"the Python package {name}" for name in modules if not importlib.util.find_spec(name)]
    programs = ("cmake", "ninja") if compiles else ()
    found += [f"the program {name}" for name in programs if not shutil.which(name)]
    cutlass = os.environ.get("GENAI_OPS_CUTLASS_DIR", "")
    if not builds:
        if not (options.work / "site/built").exists():
            found.append("its build step to have run")
    elif libraries:
        names = _GPU_FILES[options.rehearse :]
        found += [str(libraries / name) for name in names if not (libraries / name).is_file()]
    elif not options.rehearse and not sources.find("cutlass", cutlass):
        found.append(
            "CUTLASS's headers: run `make toolchains CK=OFF` where there is a network, "
            "and bring .toolchains/"
        )
    return found


class Check:
    def __init__(self, options: argparse.Namespace) -> None:
        self.options, self.folder, self.site = options, options.work, options.work / "site"
        self.backend = "cpu" if options.rehearse else "cutlass"
        self.results: dict[str, Any] = {"format": FORMAT, "version": 1, "steps": {}}
        if "build" not in options.steps:  # Those of the same build's earlier steps stay.
            with suppress(OSError, ValueError, AttributeError):
                if (earlier := json.loads(options.out.read_text())).get("format") == FORMAT:
                    self.results = earlier
        self.step, self.started = "", 0.0

    def take(self, step: str) -> bool:
        print(f"== {step}", flush=True)
        self.step, self.started = step, time.monotonic()
        self.log.write_text("")
        self.report.unlink(missing_ok=True)
        record: dict[str, Any] = {"status": "running"}
        self.results["steps"][step] = record
        try:
            passed = {"build": self.build, "bench": self.bench}.get(step, self.test)()
            record["status"] = 0 if passed else "out of time" if self.is_late else 1
        except KeyboardInterrupt:
            record["status"] = "interrupted"
            raise
        finally:
            self.save()
            print(record["output"][-8000:], flush=True)
        return passed

    @property
    def log(self) -> Path:
        return self.folder / f"{self.step}.log"

    @property
    def report(self) -> Path:
        """What pytest or `genai-ops bench` writes."""
        return self.folder / f"{self.step}.report"

    @property
    def is_late(self) -> bool:
        return time.monotonic() - self.started > self.options.seconds

    def save(self) -> None:
        output, steps = self.log.read_text(errors="replace"), self.results["steps"]
        record = steps[self.step]
        record |= {"seconds": round(time.monotonic() - self.started, 1), "output": output[-8000:]}
        if self.step == "bench":
            is_written = self.report.exists()
            self.results["bench"] = json.loads(self.report.read_text()) if is_written else None
        elif self.step in TESTS:
            is_over = record["status"] != "running" and self.report.exists()
            record["tests"] = asdict(junit.read(self.report) if is_over else junit.from_log(output))
            each = [step["tests"] for step in steps.values() if "tests" in step]
            count = sum(tests["count"] for tests in each)
            failures = {name: why for tests in each for name, why in tests["failures"].items()}
            self.results["tests"] = {"count": count, "failures": failures}
        write_atomically(self.options.out, json.dumps(self.results, indent=1) + "\n")

    def run(self, *command: str | Path) -> bool:
        environment = os.environ | {
            "PYTHONPATH": os.pathsep.join([str(self.site), *sys.path[1:]]),
            "PYTHONUNBUFFERED": "1",
            "GENAI_OPS_TUNING_CACHE": str(self.folder / "none"),
        }
        with self.log.open("a") as log:
            process = subprocess.Popen(
                command, cwd=ROOT, env=environment, stdout=log, stderr=log, start_new_session=True
            )
        try:
            while process.poll() is None and not self.is_late:
                self.save()
                with suppress(subprocess.TimeoutExpired):
                    process.wait(_SECONDS_BETWEEN_SAVES)
        finally:
            # After Ctrl-C, pytest and the benchmarks write what they have. A hung kernel does not.
            for number in (signal.SIGINT, signal.SIGKILL) if process.poll() is None else ():
                with suppress(ProcessLookupError, subprocess.TimeoutExpired):
                    os.killpg(process.pid, number)
                    process.wait(_SECONDS_TO_STOP if number == signal.SIGINT else 1)
        return process.returncode == 0

    def python(self, *arguments: str | Path) -> bool:
        # With -S, an editable install cannot stand in for what was just built.
        return self.run(sys.executable, "-S", *arguments)

    def build(self) -> bool:
        libraries, options = self.options.libraries, {"CK": "OFF", "CUTLASS": "OFF", "PYTHON": "ON"}
        shutil.rmtree(self.site, ignore_errors=True)
        if self.backend == "cutlass" and not self.python("-c", _ARCHITECTURE):
            return False
        if self.backend == "cutlass" and not libraries:
            code = re.findall(r"sm_\d+", self.log.read_text())[-1]
            architecture = "sm_90a" if code == "sm_90" else code
            options |= {"CUTLASS": "ON", "SIMULATOR": "OFF", "NVIDIA_ARCHITECTURES": architecture}
        shutil.copytree(ROOT / "python", self.site)
        version = read_toml(ROOT / "pyproject.toml")["project"]["version"]
        (about := self.site / f"genai_ops-{version}.dist-info").mkdir()
        metadata = f"Metadata-Version: 2.1\nName: genai-ops\nVersion: {version}\n"
        (about / "METADATA").write_text(metadata)
        is_complete = _has_this_pythons_core(libraries)
        if not is_complete and not self.compile(options):
            return False
        patterns = (*_GPU_FILES, *[*_HOST_FILES, "_core.*.so"] * is_complete)
        for pattern in patterns if libraries else ():
            for path in libraries.glob(pattern):
                shutil.copy(path, self.site / "genai_ops")
        # This says why, if the libraries do not suit this checkout or this GPU.
        trial = f"import genai_ops\nwith genai_ops.use_backend({self.backend!r}): pass"
        if not self.python("-c", trial):
            return False
        (self.site / "built").touch()
        return True

    def compile(self, options: dict[str, str]) -> bool:
        nanobind = Path(str(importlib.util.find_spec("nanobind").origin)).parent  # type: ignore[union-attr]
        flags = [f"-DGENAI_OPS_{name}={value}" for name, value in options.items()]
        flags += [f"-DPython_EXECUTABLE={sys.executable}", f"-Dnanobind_ROOT={nanobind / 'cmake'}"]
        build = self.folder / "build"
        return (
            self.run("cmake", "-S", ROOT, "-B", build, "-GNinja", *flags)
            and self.run("cmake", "--build", build)
            and self.run("cmake", "--install", build, "--prefix", self.site)
        )

    def test(self) -> bool:
        arguments = TESTS[self.step]
        if self.options.rehearse:  # The CPU has no tiles.
            arguments = ["tests/contract/test_linear.py"]
        elif importlib.util.find_spec("xdist"):
            arguments = [*arguments, "-n", str(min(os.cpu_count() or 1, 8))]
        options = ["-v", "--tb=short", "-ofaulthandler_timeout=100", f"--junitxml={self.report}"]
        return self.python("-m", "pytest", *options, "--backend", self.backend, *arguments)

    def bench(self) -> bool:
        cases = ["--shapes", "1x512x512"] if self.options.rehearse else ["--targets", "gpu"]
        options = ["--backend", self.backend, "--processes=1", "--seconds=0.5", "--fail-on-miss"]
        return self.python("-m", "genai_ops.cli", "bench", *options, "--out", self.report, *cases)


def _steps(text: str) -> list[str]:
    names = re.findall(r"[^,\s]+", text)
    if not names or not set(names) <= set(STEPS):
        raise argparse.ArgumentTypeError(f"{text!r} is not a list from {', '.join(STEPS)}")
    return [step for step in STEPS if step in names]


def _path(text: str) -> Path:
    return Path(text).expanduser().resolve()


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--out", type=_path, default=ROOT / "build/gpu-check.json")
    add("--work", type=_path, default=ROOT / "build/gpu-check", help="for the build and the logs")
    add("--steps", type=_steps, default=list(STEPS), metavar=",".join(STEPS))
    files = " and ".join(_GPU_FILES)
    add("--libraries", type=_path, metavar="DIR", help=f"has {files} from another build")
    add("--seconds", type=float, default=STEP_SECONDS, help="after which a step is stopped")
    add("--rehearse", action="store_true", help="take every step briefly, on the CPU back end")
    options = parser.parse_args()
    if (libraries := options.libraries) and libraries.is_relative_to(options.work / "site"):
        parser.error(f"--libraries is in {options.work / 'site'}, which the build step empties")
    if libraries and options.out in [
        path.resolve() for each in ("*.so", "build.json") for path in libraries.glob(each)
    ]:
        parser.error(f"--out is {options.out}, which is one of the files in --libraries")
    return options


def main() -> None:
    options = _options()
    if lacking := missing(options):
        sys.exit("\n".join(f"gpu-check needs {what}" for what in lacking))
    options.work.mkdir(parents=True, exist_ok=True)
    for number in (signal.SIGINT, signal.SIGTERM):  # The steps would inherit an ignored SIGINT.
        signal.signal(number, signal.default_int_handler)
    check, failed = Check(options), []
    try:
        for step in options.steps:
            if not check.take(step):
                failed.append(step + " (out of time)" * check.is_late)
                if step == "build":
                    break
    except KeyboardInterrupt:
        failed.append(f"{check.step} (interrupted)")
    print(f"The results are in {options.out}, and the logs in {options.work}")
    if failed == ["build (out of time)"]:
        sys.exit("The build is out of time. Run this again, and it resumes.")
    if failed:
        sys.exit(f"These steps failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
