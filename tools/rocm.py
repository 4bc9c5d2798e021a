"""Says which AMD architectures the installed ROCm can build, for CMake and `make toolchains`."""

import json
import os
import re
import sys
from dataclasses import dataclass
from pathlib import Path

# The oldest ROCm for each, and what is wrong with an older one.
_OLDEST = {
    "gfx942": ((6, 3), "the kernels are version 6 code objects"),
    "gfx950": ((7, 2), "6.3 lacks it, and 7.0 is reported to miscompile its block-scaled GEMM"),
}


@dataclass(frozen=True)
class Rocm:
    path: Path
    version: tuple[int, int] | None
    """None if it records none. It is then taken to be new enough."""

    def objection(self, architecture: str) -> str | None:
        oldest, reason = _OLDEST.get(architecture, ((0, 0), ""))
        if self.version is None or self.version >= oldest:
            return None
        found, needed = (".".join(map(str, each)) for each in (self.version, oldest))
        return (
            f"{self.path} has ROCm {found}, and {architecture} needs {needed} or later ({reason})"
        )


def find() -> Rocm | None:
    path = Path(os.environ.get("ROCM_PATH", "/opt/rocm"))
    if not all(
        (path / each).exists() for each in ("llvm/bin/clang++", "include/hip/hip_runtime.h")
    ):
        return None
    for name, pattern in (
        (".info/version", r"(\d+)\.(\d+)"),
        ("include/hip/hip_version.h", r"(?s)HIP_VERSION_MAJOR\s+(\d+).*?HIP_VERSION_MINOR\s+(\d+)"),
    ):
        if (path / name).is_file() and (found := re.search(pattern, (path / name).read_text())):
            return Rocm(path, (int(found[1]), int(found[2])))
    return Rocm(path, None)


def main() -> None:
    """Prints JSON for CMake, or nothing. The arguments are the architectures."""
    if rocm := find():
        refused = {name: why for name in sys.argv[1:] if (why := rocm.objection(name))}
        print(json.dumps({"path": str(rocm.path), "refused": refused}))


if __name__ == "__main__":
    main()
