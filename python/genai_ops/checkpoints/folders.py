"""Writes a model's folder whole or not at all, and keeps the other files in it."""

import ctypes
import os
import re
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from genai_ops.checkpoints.files import read_json

_CONFIG = "config.json"
_OF_A_MODEL = re.compile(
    r"(hf_quant_)?config\.json|model(-\d+-of-\d+)?\.safetensors|model\.safetensors\.index\.json"
)
_CURRENT_FOLDER, _EXCHANGE = -100, 2  # Linux's AT_FDCWD and RENAME_EXCHANGE.


def _is_of_a_model(path: Path) -> bool:
    return bool(_OF_A_MODEL.fullmatch(path.name))


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _exchange(draft: Path, folder: Path) -> None:
    """What the folder has besides its model is linked into the draft first."""
    for path in folder.iterdir():
        if not _is_of_a_model(path) and not (draft / path.name).exists():
            if path.is_dir() and not path.is_symlink():
                shutil.copytree(path, draft / path.name, symlinks=True, copy_function=os.link)
            else:
                os.link(path, draft / path.name, follow_symlinks=False)
    shutil.copymode(folder, draft)
    libc = ctypes.CDLL(None, use_errno=True)
    if Path.cwd().is_relative_to(folder):
        raise OSError(f"{folder} holds a model, which cannot be replaced from within it")
    if libc.renameat2(_CURRENT_FOLDER, bytes(draft), _CURRENT_FOLDER, bytes(folder), _EXCHANGE):
        reason = os.strerror(ctypes.get_errno())
        raise OSError(
            f"{folder} holds a model, which cannot be replaced in one step ({reason}); "
            "save to a new folder"
        )


@contextmanager
def drafted(folder: Path) -> Iterator[Path]:
    folder = folder.expanduser().resolve()
    if (folder / _CONFIG).exists() and "model_type" not in read_json(folder / _CONFIG):
        raise FileExistsError(f"{folder / _CONFIG} is not a model's, and saving would replace it")
    is_beside_others = folder.exists() and not any(map(_is_of_a_model, folder.iterdir()))
    draft = (folder if is_beside_others else folder.parent) / f".{secrets.token_hex(8)}.draft"
    draft.mkdir(parents=True)
    try:
        yield draft
        for path in draft.iterdir():
            _sync(path)
        if is_beside_others:  # It is no model until its config arrives.
            for path in sorted(draft.iterdir(), key=lambda path: path.name == _CONFIG):
                path.replace(folder / path.name)
        elif folder.exists():
            _exchange(draft, folder)
        else:
            draft.rename(folder)
    finally:
        shutil.rmtree(draft, ignore_errors=True)
