"""Installs what the GPU builds and the simulator need. What is there already is left alone."""

import os
import shutil
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

from tools import sources
from tools.sources import TOOLCHAINS
from tools.tables import TableError


def run(*command: str | Path) -> None:
    print("+", *command, flush=True)
    subprocess.run(command, check=True)


def has_rocm() -> bool:
    """By the same test as cmake/hip.cmake."""
    rocm = Path(os.environ.get("ROCM_PATH", "/opt/rocm"))
    return (rocm / "llvm/bin/clang++").exists() and (rocm / "include/hip/hip_runtime.h").exists()


def install_debian(packages: list[str]) -> None:
    if not shutil.which("apt-get"):
        print(f"There is no apt-get. Install what Debian calls {', '.join(packages)} yourself.")
        return
    query = ["dpkg-query", "--show", "--showformat=${db:Status-Status}"]
    missing = [
        name
        for name in packages
        if subprocess.run([*query, name], capture_output=True).stdout != b"installed"
    ]
    if missing:
        apt = ["sudo"] * (os.geteuid() != 0) + ["env", "DEBIAN_FRONTEND=noninteractive", "apt-get"]
        run(*apt, "update", "-qq")
        run(*apt, "install", "-y", "-qq", "--no-install-recommends", *missing)


def unpack_headers(pin: dict[str, str]) -> None:
    """Takes a tree's `include` folder from a wheel, and installs nothing."""
    target = sources.unpacked(pin)
    if target.exists():
        return
    with tempfile.TemporaryDirectory(dir=TOOLCHAINS) as scratch:
        download = ["download", "--quiet", "--no-deps", "--only-binary=:all:", "--dest", scratch]
        run(sys.executable, "-m", "pip", *download, pin["package"])
        with zipfile.ZipFile(next(Path(scratch).glob("*.whl"))) as wheel:
            inside = f"{pin['path_in_package']}/include/"
            wheel.extractall(
                scratch, [name for name in wheel.namelist() if name.startswith(inside)]
            )
        (Path(scratch) / pin["path_in_package"]).rename(target)


def install_runtime(packages: list[str]) -> None:
    prefix = TOOLCHAINS / "rocm"
    done = prefix / "installed"
    if done.exists() and done.read_text().split() == packages:
        return
    if not shutil.which("micromamba"):
        sys.exit(
            "micromamba is missing; install it (https://mamba.readthedocs.io), or install ROCm"
        )
    shutil.rmtree(prefix, ignore_errors=True)
    options = ["--quiet", "--yes", "--prefix", str(prefix), "--channel", "conda-forge"]
    run("micromamba", "create", *options, packages[0])
    # The device libraries ask for a compiler of their own, which we do not use.
    run("micromamba", "install", *options, "--no-deps", *packages[1:])
    done.write_text(" ".join(packages))


def main() -> None:
    pins = sources.pins()
    TOOLCHAINS.mkdir(exist_ok=True)
    if has_rocm():
        install_debian(pins["simulator"]["debian"])
    else:
        install_debian(pins["hip"]["debian"] + pins["simulator"]["debian"])
        install_runtime(pins["hip"]["conda_forge"])
        unpack_headers(pins["hip"])
    for library in sources.LANDMARKS:
        if not sources.find(library):
            unpack_headers(pins[library])
    (TOOLCHAINS / "installed").touch()
    print("Now `make setup` builds the GPU back ends and the simulator too.")


if __name__ == "__main__":
    try:
        main()
    except (TableError, subprocess.CalledProcessError) as error:
        sys.exit(str(error))
