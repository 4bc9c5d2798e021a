"""Finds a pinned library's headers, and says where they came from."""

import argparse
import hashlib
import importlib.metadata
import json
import sys
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from tools.rows import ROOT, TableError, read_toml

TOOLCHAINS = ROOT / ".toolchains"
# A file that tells each library's tree from any other folder.
LANDMARKS = {"composable_kernel": "include/ck/ck.hpp", "cutlass": "include/cutlass/cutlass.h"}


@dataclass(frozen=True)
class Source:
    path: str
    origin: str
    headers_sha256: str
    pin: str
    is_pinned: bool
    """Whether the headers are those that pins.toml records."""


def pins(root: Path = ROOT) -> dict[str, Any]:
    return read_toml(root / "third_party/pins.toml")


def hash_headers(tree: Path) -> str:
    digest, include = hashlib.sha256(), tree / "include"
    for name in sorted(path.relative_to(include).as_posix() for path in include.rglob("*")):
        if (include / name).is_file():
            digest.update(name.encode() + hashlib.sha256((include / name).read_bytes()).digest())
    return digest.hexdigest()


def _installed(pin: dict[str, str]) -> Path | None:
    name, _, version = pin["package"].partition("==")
    try:
        package = importlib.metadata.distribution(name)
    except importlib.metadata.PackageNotFoundError:
        return None
    return (
        Path(str(package.locate_file(pin["path_in_package"])))
        if package.version == version
        else None
    )


def unpacked(pin: dict[str, str], toolchains: Path = TOOLCHAINS) -> Path:
    """Where `make toolchains` puts a package's tree. A new pin gets a new folder."""
    return toolchains / pin["package"].replace("==", "-")


def find(library: str, named: str = "", root: Path = ROOT) -> Source | None:
    """The folder that the user named, else the submodule, else the pinned package."""
    pin, landmark = pins(root)[library], LANDMARKS[library]
    if named and not (Path(named) / landmark).is_file():
        raise TableError(f"{named} is not a {library} tree: it has no {landmark}")
    package = f"the package {pin['package']}"
    for tree, origin in (
        (Path(named).resolve() if named else None, f"the folder {named}"),
        (root / "third_party" / library, "the submodule"),
        (unpacked(pin, root / TOOLCHAINS.name), package),
        (_installed(pin), package),
    ):
        if tree and (tree / landmark).is_file():
            digest = hash_headers(tree)
            return Source(
                str(tree), origin, digest, pin["revision"], digest == pin["headers_sha256"]
            )
    return None


def main() -> None:
    """Prints JSON for CMake, or nothing."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("library", choices=[*LANDMARKS, "hip"])
    parser.add_argument("folder", nargs="?", default="")
    options = parser.parse_args()
    try:
        if options.library == "hip":
            print(json.dumps({"path": str(unpacked(pins()["hip"]))}))
        elif source := find(options.library, options.folder):
            print(json.dumps(asdict(source)))
    except TableError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
