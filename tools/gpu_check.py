"""Builds for this machine's NVIDIA GPU, runs the benchmarks and the tests, and writes one file.

It uses the packages of the Python that runs it, and no network.
"""

import argparse
import importlib.util
import json
import os
import re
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

_MODULES = ("torch", "nanobind", "pytest", "hypothesis", "rich", "mpmath")
_MOST_SECONDS = {"bench": 240, "test": 420}
_ARCHITECTURE = "import torch; print('sm_%d%d' % torch.cuda.get_device_capability())"


def missing(backend: str) -> list[str]:
    found = [
        f"the Python package {name}" for name in _MODULES if not importlib.util.find_spec(name)
    ]
    found += [f"the program {name}" for name in ("cmake", "ninja") if not shutil.which(name)]
    if backend == "cutlass" and not sources.find(
        "cutlass", os.environ.get("GENAI_OPS_CUTLASS_DIR", "")
    ):
        found.append(
            "CUTLASS's headers: run `make toolchains CK=OFF` where there is a network, "
            "and bring .toolchains/"
        )
    return found


class Check:
    def __init__(self, backend: str, folder: Path, out: Path) -> None:
        self.backend, self.folder, self.site = backend, folder, folder / "site"
        self.out = out
        self.results: dict[str, Any] = {"format": "genai-ops gpu-check", "version": 1, "steps": {}}

    def run(self, step: str, *command: str | Path) -> bool:
        print(f"== {step}", flush=True)
        # With -S, an editable install cannot stand in for what was just built.
        paths = [str(self.site), *sys.path[1:]]
        environment = os.environ | {
            "PYTHONPATH": os.pathsep.join(paths),
            "GENAI_OPS_TUNING_CACHE": str(self.folder / "none"),
        }
        start, log = time.monotonic(), self.folder / "step.log"
        with log.open("w") as file:
            process = subprocess.Popen(
                command, cwd=ROOT, env=environment, stdout=file, stderr=file, start_new_session=True
            )
        try:
            with suppress(subprocess.TimeoutExpired):
                process.wait(_MOST_SECONDS.get(step))
        finally:
            if process.poll() is None:  # A kernel may hang.
                os.killpg(process.pid, signal.SIGTERM)
                with suppress(subprocess.TimeoutExpired):
                    process.wait(10)
                process.kill()
            output = log.read_text(errors="replace")[-8000:]
            print(output, flush=True)
            seconds = round(time.monotonic() - start, 1)
            self.results["steps"][step] = {
                "status": process.wait(),
                "seconds": seconds,
                "output": output,
            }
            self.save()
        return process.returncode == 0

    def python(self, step: str, *arguments: str | Path) -> bool:
        return self.run(step, sys.executable, "-S", *arguments)

    def build(self) -> bool:
        options = {"CK": "OFF", "CUTLASS": "OFF", "PYTHON": "ON"}
        if self.backend == "cutlass":
            if not self.python("find the GPU", "-c", _ARCHITECTURE):
                return False
            code = re.findall(r"sm_\d+", self.results["steps"]["find the GPU"]["output"])[-1]
            options |= {
                "CUTLASS": "ON",
                "NVIDIA_ARCHITECTURES": "sm_90a" if code == "sm_90" else code,
            }
        nanobind = Path(str(importlib.util.find_spec("nanobind").origin)).parent  # type: ignore[union-attr]
        flags = [f"-DGENAI_OPS_{name}={value}" for name, value in options.items()]
        flags += [f"-DPython_EXECUTABLE={sys.executable}", f"-Dnanobind_ROOT={nanobind / 'cmake'}"]
        shutil.rmtree(self.site, ignore_errors=True)
        shutil.copytree(ROOT / "python", self.site)
        version = read_toml(ROOT / "pyproject.toml")["project"]["version"]
        (about := self.site / f"genai_ops-{version}.dist-info").mkdir()
        (about / "METADATA").write_text(
            f"Metadata-Version: 2.1\nName: genai-ops\nVersion: {version}\n"
        )
        build = self.folder / "build"
        return (
            self.run("configure", "cmake", "-S", ROOT, "-B", build, "-GNinja", *flags)
            and self.run("build", "cmake", "--build", build)
            and self.run("install", "cmake", "--install", build, "--prefix", self.site)
        )

    def test(self, paths: list[str]) -> bool:
        report = self.folder / "tests.xml"
        report.unlink(missing_ok=True)
        workers = (
            ["-n", str(min(os.cpu_count() or 1, 8))] if importlib.util.find_spec("xdist") else []
        )
        passed = self.python(
            "test",
            "-m",
            "pytest",
            "-q",
            "--tb=short",
            "-ofaulthandler_timeout=100",
            *workers,
            f"--junitxml={report}",
            "--backend",
            self.backend,
            *paths,
        )
        self.results["tests"] = asdict(junit.read(report))
        return passed

    def bench(self, cases: list[str]) -> bool:
        out = self.folder / "bench.json"
        out.unlink(missing_ok=True)
        passed = self.python(
            "bench",
            "-m",
            "genai_ops.cli",
            "bench",
            "--backend",
            self.backend,
            "--processes",
            "1",
            "--seconds",
            "0.5",
            "--out",
            out,
            *cases,
        )
        self.results["bench"] = json.loads(out.read_text()) if out.exists() else None
        self.save()
        return passed

    def save(self) -> None:
        draft = self.out.with_name(self.out.name + ".draft")
        draft.write_text(json.dumps(self.results, indent=1) + "\n")
        draft.replace(self.out)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=ROOT / "build/gpu-check.json")
    parser.add_argument(
        "--rehearse", action="store_true", help="take every step briefly, on the CPU back end"
    )
    options = parser.parse_args()
    backend = "cpu" if options.rehearse else "cutlass"
    if lacking := missing(backend):
        sys.exit("\n".join(f"gpu-check needs {what}" for what in lacking))
    check = Check(backend, ROOT / "build/gpu-check", options.out)
    for folder in (check.folder, options.out.parent):
        folder.mkdir(parents=True, exist_ok=True)
    tests = (
        ["tests/contract/test_linear.py"]
        if options.rehearse
        else ["tests/contract", "tests/regression"]
    )
    cases = ["--shapes", "1x512x512"] if options.rehearse else ["--targets", "gpu"]
    passed = [check.bench(cases), check.test(tests)] if check.build() else []
    check.save()
    print(f"The results are in {options.out}")
    sys.exit(passed != [True, True])


if __name__ == "__main__":
    main()
