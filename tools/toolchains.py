"""Installs what the GPU builds and the simulator need. What is there already is left alone."""

import argparse
import os
import re
import shutil
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path
from typing import Any

from tools import rocm, sources
from tools.architectures import architectures
from tools.fetch import GitError, fetch
from tools.rows import ROOT, TableError
from tools.sources import TOOLCHAINS

_CONDA_FORGE = ("--quiet", "--yes", "--channel", "conda-forge")


def run(*command: str | Path) -> None:
    print("+", *command, file=sys.stderr, flush=True)
    subprocess.run(command, check=True)


def has_rocm_for(architectures: list[str]) -> bool:
    """The build leaves out those that it is too old for, and says so."""
    found = rocm.find()
    return found is not None and not all(map(found.objection, architectures))


def has_nvcc() -> bool:
    """By the same test as cmake/cuda.cmake."""
    homes = f"{os.environ.get('CUDA_HOME', '')}/bin:{os.environ['PATH']}:/usr/local/cuda/bin"
    return bool(shutil.which("nvcc", path=homes))


def is_installed(prefix: Path, packages: list[str]) -> bool:
    """If not, it clears away whatever is there."""
    done = prefix / "installed"
    if done.exists() and done.read_text().split() == packages:
        return True
    shutil.rmtree(prefix, ignore_errors=True)
    return False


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


def unpack(pin: dict[str, str], target: Path, part: str = "include/") -> None:
    """Takes a part of the pin's folder from its wheel, and installs nothing."""
    if target.exists():
        return
    TOOLCHAINS.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=TOOLCHAINS) as scratch:
        download = ["download", "--quiet", "--no-deps", "--only-binary=:all:", "--dest", scratch]
        run(sys.executable, "-m", "pip", *download, pin["package"])
        with zipfile.ZipFile(next(Path(scratch).glob("*.whl"))) as wheel:
            inside = f"{pin['path_in_package']}/{part}"
            names = [name for name in wheel.namelist() if name.startswith(inside)]
            wheel.extractall(scratch, names)
        (Path(scratch) / pin["path_in_package"]).rename(target)


def _take_from_conda_forge(pin: dict[str, Any], tree: Path) -> None:
    """Only the headers that the pinned revision has too, so that both have one hash."""
    prefix = tree.with_name("prefix")
    run("micromamba", "create", *_CONDA_FORGE, "--prefix", prefix, "--no-deps", pin["conda_forge"])
    extras = {prefix / "include" / name for name in pin.get("not_in_revision", ())}
    shutil.copytree(
        prefix / "include",
        tree / "include",
        ignore=lambda folder, names: [name for name in names if Path(folder, name) in extras],
    )


def provide_headers(library: str, root: Path = ROOT) -> None:
    pin, source = sources.pins(root)[library], sources.find(library, root=root)
    if source and source.is_pinned:
        return
    if "package" in pin:
        unpack(pin, sources.unpacked(pin))
        return
    if pin.get("patched"):
        print(f"The pinned {library} is no revision's. Name its folder in CK_DIR or CUTLASS_DIR.")
        return
    with tempfile.TemporaryDirectory(dir=root / TOOLCHAINS.name) as scratch:
        tree = folder = Path(scratch, "tree")
        if "conda_forge" in pin and shutil.which("micromamba"):
            origin = pin["conda_forge"]
            _take_from_conda_forge(pin, tree)
        else:
            origin = f"{pin['revision']} of {pin['url']}"
            found = fetch(library, pin["url"], pin["revision"], folder, pin.get("subdirectory", ""))
            tree = folder / found.subdirectory
        if sources.hash_headers(tree) != pin["headers_sha256"]:
            sys.exit(f"{origin} has other headers than pins.toml records")
        shutil.rmtree(tree / ".git", ignore_errors=True)
        tree.rename(sources.snapshot(library, pin["headers_sha256"], root))


def install_runtime(packages: list[str]) -> None:
    prefix = TOOLCHAINS / "rocm"
    if is_installed(prefix, packages):
        return
    if not shutil.which("micromamba"):
        sys.exit(
            "micromamba is missing; install it (https://mamba.readthedocs.io), or a recent ROCm"
        )
    options = [*_CONDA_FORGE, "--prefix", str(prefix)]
    run("micromamba", "create", *options, packages[0])
    # The device libraries ask for a compiler of their own, which we do not use.
    run("micromamba", "install", *options, "--no-deps", *packages[1:])
    (prefix / "installed").write_text(" ".join(packages))


def install_wheels(folder: str, packages: list[str]) -> None:
    prefix = TOOLCHAINS / folder
    if not is_installed(prefix, packages):
        options = ["--quiet", "--no-deps", "--only-binary=:all:", "--target", str(prefix)]
        run(sys.executable, "-m", "pip", "install", *options, *packages)
        (prefix / "installed").write_text(" ".join(packages))


def for_ck(pins: dict[str, Any], architectures: list[str]) -> None:
    if has_rocm_for(architectures):
        install_debian(pins["simulator"]["debian"])
    else:
        install_debian(pins["hip"]["debian"] + pins["simulator"]["debian"])
        install_runtime(pins["hip"]["conda_forge"])
        unpack(pins["hip"], sources.unpacked(pins["hip"]))
    provide_headers("composable_kernel")


def for_cutlass(pins: dict[str, Any]) -> None:
    if not has_nvcc():
        install_wheels("cuda", pins["cuda"]["compiler"])
    install_wheels("cuda-tools", pins["cuda"]["tools"])
    provide_headers("cutlass")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--without", choices=("ck", "cutlass"), action="append", default=[])
    parser.add_argument(
        "--amd-architectures", default=",".join(architectures("ck")), metavar="NAME,..."
    )
    options = parser.parse_args()
    TOOLCHAINS.mkdir(exist_ok=True)
    if "ck" not in options.without:
        for_ck(sources.pins(), re.findall(r"\w+", options.amd_architectures))
    if "cutlass" not in options.without:
        for_cutlass(sources.pins())
    (TOOLCHAINS / "installed").touch()
    print("Now `make setup` builds the GPU back ends and the simulator too.")


if __name__ == "__main__":
    try:
        main()
    except (TableError, GitError, subprocess.CalledProcessError) as error:
        sys.exit(str(error))
