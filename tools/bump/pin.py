"""Moves the pin: all of the checkout's part in it, or none."""

import shutil
import signal
import tempfile
from contextlib import ExitStack
from pathlib import Path

import tomlkit

from genai_ops.runtime.atomic import write_atomically
from tools import sources
from tools.bump.candidate import Candidate
from tools.bump.library import Library, Refusal
from tools.fetch import git

_PINS, _MODULES = "third_party/pins.toml", ".gitmodules"


def require_committed(root: Path, library: Library) -> None:
    paths = (_PINS, _MODULES, f"third_party/{library.pin}")
    if status := git(root, "status", "--porcelain", "--", *paths):
        names = ", ".join(line[3:] for line in status.splitlines())
        raise Refusal(
            f"there are uncommitted changes to {names}, which a bump writes; commit or undo them"
        )


def _new_pins(text: str, library: Library, candidate: Candidate, excluded: dict[str, str]) -> str:
    document = tomlkit.parse(text)
    old, revision = document.unwrap()[library.pin], candidate.revision
    entry = {key: old[key] for key in ("url", "revision", "subdirectory") if key in old}
    if revision:
        entry = {"url": revision.url, "revision": revision.commit}
        entry |= {"subdirectory": revision.subdirectory} if revision.subdirectory else {}
    if candidate.headers_sha256 == old["headers_sha256"]:
        of_a_package = ("package", "path_in_package", "conda_forge", "not_in_revision")
        entry |= {key: old[key] for key in of_a_package if key in old}
    if not revision and (candidate.headers_sha256 != old["headers_sha256"] or old.get("patched")):
        entry["patched"] = True
    entry["headers_sha256"] = candidate.headers_sha256
    if excluded:
        entry["excluded"] = excluded
    # Tomlkit counts the comment above the next table as this one's, so only the lines are replaced.
    start = text.index(f"[{library.pin}]")
    lines = text[start:].splitlines(keepends=True)
    tables = (i for i, line in enumerate(lines) if line.startswith("["))
    end = next((i for i in tables if not lines[i].startswith(f"[{library.pin}")), len(lines))
    while not lines[end - 1].strip() or lines[end - 1].startswith("#"):
        end -= 1
    result = text[:start] + tomlkit.dumps({library.pin: entry}) + "".join(lines[end:])
    if tomlkit.parse(result).unwrap() != document.unwrap() | {library.pin: entry}:
        raise Refusal(f"{_PINS} must keep the tables of {library.pin} together")
    return result


def move(root: Path, library: Library, candidate: Candidate, excluded: dict[str, str]) -> None:
    require_committed(root, library)
    link, revision = f"third_party/{library.pin}", candidate.revision
    old = {name: (root / name).read_bytes().decode() for name in (_PINS, _MODULES)}
    pins = _new_pins(old[_PINS].removeprefix("\ufeff"), library, candidate, excluded)
    copy = sources.snapshot(library.pin, candidate.headers_sha256, root)
    with ExitStack() as shield, ExitStack() as undo:
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            shield.callback(signal.signal, number, signal.signal(number, signal.SIG_IGN))
        if not copy.exists():
            copy.parent.mkdir(exist_ok=True)
            with tempfile.TemporaryDirectory(dir=copy.parent) as scratch:
                shutil.copytree(candidate.tree, Path(scratch, "tree")).rename(copy)
            undo.callback(shutil.rmtree, copy)
        for name, text in old.items():
            undo.callback(write_atomically, root / name, text)
        write_atomically(root / _PINS, pins)
        if revision:
            git(root, "config", "--file", _MODULES, f"submodule.{link}.url", revision.url)
            # Last, since git changes its index all at once or not at all.
            git(root, "update-index", "--cacheinfo", f"160000,{revision.commit},{link}")
        undo.pop_all()
