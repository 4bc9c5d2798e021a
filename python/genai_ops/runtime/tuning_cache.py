"""The tuning cache: {"version": 1, "devices": {device: {pin: {problem: choice}}}}."""

import json
import math
import os
import re
import warnings
from contextlib import AbstractContextManager
from pathlib import Path
from typing import NamedTuple

from genai_ops.runtime import core
from genai_ops.runtime.atomic import write_atomically
from genai_ops.runtime.files import BadFileError, read_limited_json

VERSION, LARGEST_MIB = 1, 16
Devices = dict[str, dict[str, dict[str, str]]]


class Scope(NamedTuple):
    """What a timing holds for."""

    device: str
    pin: str
    """Of the kernels: CK's or CUTLASS's headers, or this package's version."""


class NewerCacheError(BadFileError):
    pass


def path() -> Path:
    folder = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(os.environ.get("GENAI_OPS_TUNING_CACHE") or Path(folder, "genai_ops/tuning.json"))


def _is_nested_text(value: object, depth: int) -> bool:
    if depth == 0:
        return isinstance(value, str) and value.isascii()
    return isinstance(value, dict) and all(
        key.isprintable() and _is_nested_text(each, depth - 1) for key, each in value.items()
    )


def _read() -> Devices:
    if not os.path.exists(path()):
        return {}
    found = read_limited_json(path(), LARGEST_MIB)
    version = found.get("version") if isinstance(found, dict) else None
    if type(version) is int and version > VERSION:
        raise NewerCacheError(
            f"{path()}: it has version {version}, but this release reads {VERSION}"
        )
    if version != VERSION or not _is_nested_text(found.get("devices"), 3):
        raise BadFileError(f"{path()}: it is not a tuning cache")
    return found["devices"]


def _successor(choice: str, known: list[str]) -> str:
    """A released tile that is gone stands for its family's nearest.

    CK's had a width of store in their names, and CUTLASS had tiles of their own for groups.
    """
    sizes = r"(\d{1,4})x(\d{1,4})x(\d{1,4})"
    if old := re.fullmatch(rf"(\w+?)(?:_grouped)?_{sizes}_\w+_store\d_\w+", choice):
        pattern = re.compile(rf"{old[1]}_{sizes}_\w+_v\d(?:_whole_k)?")
    elif old := re.fullmatch(rf"(\w+?)_grouped_{sizes}_\w+", choice):
        pattern = re.compile(rf"{old[1]}_{sizes}_\w+(?:pingpong|cooperative|swapped)")
    else:
        return choice

    def distance(new: re.Match[str]) -> list[float]:
        sides = zip(new.groups(), old.groups()[1:], strict=True)
        m, n, k = (abs(math.log((int(a) + 1) / (int(b) + 1))) for a, b in sides)
        return [m + n, k]

    nearest = min(filter(None, map(pattern.fullmatch, known)), key=distance, default=None)
    return nearest[0] if nearest else choice


def _migrated(choices: dict[str, str], known: list[str]) -> dict[str, str]:
    successors = {choice: _successor(choice, known) for choice in set(choices.values())}
    return {problem: successors[choice] for problem, choice in choices.items()}


def load_into(backend: core.Backend, scope: Scope) -> None:
    """Whatever is damaged or stale gives a warning, and the default."""

    def warn(problem: object) -> None:
        warnings.warn(
            f"genai_ops is not using its tuning cache: {problem}; run `genai-ops tune` again",
            stacklevel=1,
        )

    try:
        pins = _read().get(scope.device, {})
    except BadFileError as error:
        warn(error)
        return
    if any(pins.values()) and scope.pin not in pins:
        warn(f"{path()} was made with other kernels than these, {scope.pin}")
    known = backend.choices.split()
    choices = _migrated(pins.get(scope.pin, {}), known)
    if gone := sorted(set(choices.values()) - set(known)):
        warn(f"{path()} chooses {gone[0]!r} for some problems, which this build lacks")
    backend.tuned = {problem: choice for problem, choice in choices.items() if choice in known}


def _write(devices: Devices) -> None:
    write_atomically(path(), json.dumps({"version": VERSION, "devices": devices}, indent=1) + "\n")


def _lock() -> AbstractContextManager[object]:
    from filelock import FileLock  # It takes a while to import, and few processes write.

    path().parent.mkdir(parents=True, exist_ok=True)
    return FileLock(f"{path().resolve()}.lock", timeout=60)


def drop(pin: str) -> int:
    """Removes one pin's entries, for every device, and counts them."""
    if not path().exists():
        return 0
    with _lock():
        devices = _read()
        dropped = [pins.pop(pin) for pins in devices.values() if pin in pins]
        if dropped:
            _write(devices)
    return sum(map(len, dropped))


def record(scope: Scope, problem: str, choice: str | None, known: list[str]) -> None:
    """None stands for the default. Other processes may do this at the same time."""
    with _lock():
        try:
            devices = _read()
        except NewerCacheError:
            raise
        except BadFileError as error:
            if not path().is_file():
                raise
            warnings.warn(f"{error}; it is now {path().name}.damaged", stacklevel=1)
            path().replace(f"{path()}.damaged")
            devices = {}
        pins = devices.setdefault(scope.device, {})
        choices = _migrated(pins.get(scope.pin, {}), known) | {problem: choice or ""}
        pins[scope.pin] = {name: each for name, each in sorted(choices.items()) if each in known}
        _write(devices)
