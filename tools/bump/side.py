"""One side of a bump: a scratch copy of the checkout, built against one tree."""

import hashlib
import json
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import tomlkit

from tools import sources
from tools.bump.library import CK, Library, Refusal, architectures_of
from tools.fetch import git
from tools.tables import why_excluded

_BUILT_FROM = (
    "CMakeLists.txt", "cmake/", "core/", "ck_ops/", "cutlass_ops/", "gpu_ops/", "gpu_sim/",
    "third_party/pins.toml", "tools/generate.py", "tools/probe.py",
    "tools/architectures.py", "tools/rows.py", "tools/tables.py",
)  # fmt: skip
_PINS = "third_party/pins.toml"
_OWN_PROGRAMS = str(Path(sys.executable).parent)


def read_checkout(root: Path) -> dict[str, bytes]:
    """What a build or a test may read, committed or not."""
    paths = (*_BUILT_FROM, "cpu_ops", "python/binding", "tests", "tools", "pyproject.toml")
    options = ("-z", "--cached", "--others", "--exclude-standard")
    names = git(root, "ls-files", *options, "--", *paths).split("\0")
    return {name: (root / name).read_bytes() for name in names if (root / name).is_file()}


@dataclass
class Side:
    library: Library
    root: Path
    folder: Path
    tree: Path
    files: dict[str, bytes]
    build: Path = field(init=False)
    instances: list[str] = field(default_factory=list)
    """Those that are, or are about to be, in its libraries."""

    def __post_init__(self) -> None:
        self.source, self.build = self.folder / "source", self.folder / "build"
        self.libraries = self.folder / "libraries"

    def choose(self, instances: list[str]) -> None:
        """Brings the copy up to date, with every other instance excluded."""
        self.instances = instances
        pins = tomlkit.parse(self.files[_PINS].decode("utf-8-sig")).unwrap()
        others = self.library.instances(self.root).keys() - set(instances)
        pins[self.library.pin]["excluded"] = dict.fromkeys(sorted(others), "left out")
        files = self.files | {_PINS: tomlkit.dumps(pins).encode()}
        for name, data in files.items():  # An unchanged file keeps its time, so the build resumes.
            path = self.source / name
            if not path.exists() or path.read_bytes() != data:
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(data)
        for path in self.source.rglob("*"):
            if path.is_file() and path.relative_to(self.source).as_posix() not in files:
                path.unlink()
        if not (link := self.source / sources.TOOLCHAINS.name).is_symlink():
            link.symlink_to(self.root / link.name)

    @property
    def architectures(self) -> list[str]:
        return architectures_of(self.instances)

    @property
    def products(self) -> list[str]:
        return [path for name in self.architectures for path in self.library.products(name)]

    def adopt_the_checkouts_build(self) -> bool:
        """If `make setup` has built this very tree since the sources last changed."""
        build = self.root / "build/package"
        try:
            record = json.loads((build / "build.json").read_text())[self.library.name]
            finished = (build / "install_manifest.txt").stat().st_mtime
            rules = (build / "build.ninja").read_text()
        except (OSError, ValueError):
            return False
        inputs = (self.root / name for name in self.files if name.startswith(_BUILT_FROM))
        is_current = (
            record.get("headers_sha256") == sources.hash_headers(self.tree)
            and not any(why_excluded(name, record.get("excluded", {})) for name in self.instances)
            # A file that the last build left out, as TILES=ci does, may be from an earlier one.
            and all(
                (build / path).exists() and path in rules
                for path in (*self.products, *map(self.library.code_object, self.instances))
            )
            and all(path.stat().st_mtime < finished for path in inputs)
        )
        if is_current:
            self.build = build
        return is_current

    def lines_of(self, *command: str | Path) -> Iterator[str]:
        """Runs it in the copy, and then sets `status`. Its children end when we do."""
        environment = os.environ | {
            "PATH": f"{_OWN_PROGRAMS}:{os.environ['PATH']}",
            "GENAI_OPS_GPU_LIBRARIES": str(self.libraries),
            "GENAI_OPS_TUNING_CACHE": str(self.folder / "no-tuning-cache"),
            "NINJA_STATUS": "[%f/%t] ",
            "OMP_WAIT_POLICY": "passive",
            "PYTEST_ADDOPTS": "",
        }
        with (
            (self.folder / "log.txt").open("a") as log,
            subprocess.Popen(
                command,
                cwd=self.source,
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
                errors="replace",
                start_new_session=True,
            ) as process,
        ):
            try:
                for line in process.stdout or ():
                    log.write(line)
                    yield line
            except BaseException:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGINT)
                raise
        self.status = process.returncode

    def run(self, *command: str | Path) -> str:
        return "".join(self.lines_of(*command))

    def configure(self) -> None:
        options: dict[str, object] = {"CK": "OFF", "CUTLASS": "OFF", "WERROR": "OFF"}
        options |= {self.library.title: "ON", f"{self.library.title}_DIR": self.tree}
        if self.library is CK:
            options["AMD_ARCHITECTURES"] = ",".join(CK.simulators)
        flags = ["-GNinja", f"-DPython_EXECUTABLE={sys.executable}"]
        flags += [f"-DGENAI_OPS_{name}={value}" for name, value in options.items()]
        output = self.run("cmake", "-S", self.source, "-B", self.build, *flags)
        if self.status:
            reason = " ".join(output.rpartition("CMake Error")[2].split())[:600]
            raise Refusal(f"the build cannot be configured: {reason}")

    def compile(self, progress: Callable[[int, int], None]) -> dict[str, str]:
        """Builds all that it can, and returns the output of each step that failed."""
        failures: dict[str, str] = {}
        target, jobs = "", str(len(os.sched_getaffinity(0)))
        for line in self.lines_of("ninja", "-C", self.build, "-k0", "-j", jobs, *self.products):
            if step := re.match(r"\[(\d+)/(\d+)\] ", line):
                target = ""
                progress(int(step[1]), int(step[2]))
            elif failed := re.match(r"FAILED: (?:\[code=\d+\] )?(\S+)", line):
                failures[target := failed[1]] = ""
            elif target and not line.startswith("ninja: "):
                failures[target] += line
        if self.status and not failures:
            raise Refusal(f"the build stopped; see {self.folder / 'log.txt'}")
        return failures

    def gather(self) -> None:
        """Puts the libraries where GENAI_OPS_GPU_LIBRARIES points."""
        shutil.rmtree(self.libraries, ignore_errors=True)
        self.libraries.mkdir()
        for path in (*self.products, "build.json"):
            shutil.copy(self.build / path, self.libraries)

    def key(self, *more: object) -> str:
        """Changes with anything that a test of the gathered libraries depends on."""
        digest = hashlib.sha256(repr((self.instances, more)).encode())
        package = sorted((self.root / "python").rglob("*.py"))
        libraries = sorted(self.libraries.iterdir())
        for data in (*self.files.values(), *map(Path.read_bytes, package + libraries)):
            digest.update(hashlib.sha256(data).digest())
        return digest.hexdigest()[:16]

    def python(self) -> Path:
        """A Python whose genai_ops has this side's libraries."""
        words: Sequence[str] = ("env", f"GENAI_OPS_GPU_LIBRARIES={self.libraries}", sys.executable)
        (script := self.folder / "python").write_text(f'#!/bin/sh\nexec {shlex.join(words)} "$@"\n')
        script.chmod(0o755)
        return script
