"""Reading a file within a limit, and writing one whole or not at all."""

import os
import secrets
from pathlib import Path


class BadFileError(ValueError):
    """Names the file, and says what is wrong with it."""


def read_limited(path: Path, most_mib: int) -> bytes:
    try:
        with path.open("rb") as file:
            data = file.read((most_mib << 20) + 1)
    except OSError as error:
        raise BadFileError(f"{path}: {error.strerror}") from None
    if len(data) > most_mib << 20:
        raise BadFileError(f"{path}: the file is over the limit of {most_mib} MiB")
    return data


def write_atomically(path: Path, text: str) -> None:
    path = path.resolve()  # A link stays one.
    draft = path.with_name(f".{secrets.token_hex(8)}.draft")
    try:
        with draft.open("x", encoding="utf-8", errors="replace", newline="") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
