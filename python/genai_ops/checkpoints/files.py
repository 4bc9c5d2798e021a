"""A checkpoint's folder: its JSON, and its tensors one at a time."""

import json
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

from torch import Tensor

from genai_ops._files import BadFileError, read_limited

WHOLE, INDEX = "model.safetensors", "model.safetensors.index.json"
COMPANIONS = ("tokenizer*", "vocab*", "merges.txt", "*.model", "*.jinja", "special_tokens_map.json",
              "added_tokens.json", "chat_template.json", "*processor_config.json")  # fmt: skip
"""The files that go with a model, besides its own."""
_LARGEST_JSON_MIB = 64


def folder_of(path_or_name: str | os.PathLike[str]) -> Path:
    if (path := Path(path_or_name).expanduser()).is_dir():
        return path
    if (
        path.exists()
        or not isinstance(path_or_name, str)
        or path_or_name.startswith(("/", ".", "~"))
    ):
        raise BadFileError(f"{path}: it is not a folder")
    from huggingface_hub import errors, snapshot_download

    try:
        return Path(
            snapshot_download(
                path_or_name, allow_patterns=["*.json", "model*.safetensors", *COMPANIONS]
            )
        )
    except (
        errors.HfHubHTTPError,
        errors.HFValidationError,
        errors.LocalEntryNotFoundError,
    ) as error:
        reason = str(error).strip().partition("\n")[0]
        raise BadFileError(
            f"{path_or_name}: it is neither a folder nor a model on the hub: {reason}"
        ) from None


def read_json(path: Path) -> dict[str, Any]:
    data = read_limited(path, _LARGEST_JSON_MIB)
    try:
        found = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise BadFileError(f"{path}: it is not JSON: {error}") from None
    if not isinstance(found, dict):
        raise BadFileError(f"{path}: it is not a JSON object")
    return found


class Entry(NamedTuple):
    path: Path
    shape: tuple[int, ...]
    dtype: str
    """As safetensors spells it."""

    @property
    def is_fp8(self) -> bool:
        return self.dtype.startswith(("F8_E4M3", "F8_E5M2"))


@contextmanager
def _naming(path: Path) -> Iterator[None]:
    from safetensors import SafetensorError

    try:
        yield
    except (SafetensorError, OSError) as error:
        raise BadFileError(f"{path}: it is cut short, or is not safetensors: {error}") from None


def _listed_in_the_index(folder: Path) -> dict[str, str]:
    listed = read_json(folder / INDEX).get("weight_map")
    if not isinstance(listed, dict) or not listed:
        raise BadFileError(f"{folder / INDEX}: it has no weight_map")
    for name, file in listed.items():
        # Links are followed, since the hub's cache is made of them.
        if (
            not isinstance(file, str)
            or file.startswith("/")
            or ".." in PurePosixPath(file).parts
            or not file.isprintable()
        ):
            raise BadFileError(f"{folder / INDEX}: it puts {name} in {file!r}, outside its folder")
    return listed


class Tensors(ExitStack):
    """Every shard is checked on opening. None is mapped, so only what is read takes memory."""

    def __init__(self, folder: Path) -> None:
        from safetensors import safe_open

        super().__init__()
        self.entries: dict[str, Entry] = {}
        self._shards: dict[Path, Any] = {}
        listed = _listed_in_the_index(folder) if (folder / INDEX).exists() else {}
        if not listed and not (folder / WHOLE).exists():
            raise BadFileError(
                f"{folder}: it has neither {WHOLE} nor {INDEX}; pickled weights are never read"
            )
        with ExitStack() as opened:
            for path in sorted({folder / file for file in listed.values()}) or [folder / WHOLE]:
                if not path.is_file():
                    raise BadFileError(f"{path}: the shard is missing")
                with _naming(path):
                    self._shards[path] = opened.enter_context(
                        safe_open(path, "pt", backend="pread")
                    )
                self._list(path)
            for name, file in listed.items():
                if name not in self.entries:
                    raise BadFileError(
                        f"{folder / file}: it lacks {name}, which the index puts there"
                    )
            self.push(opened.pop_all())

    def _list(self, path: Path) -> None:
        shard = self._shards[path]
        for name in shard.keys():  # noqa: SIM118
            if name in self.entries:
                raise BadFileError(f"{path}: {name} is in {self.entries[name].path.name} too")
            view = shard.get_slice(name)
            self.entries[name] = Entry(path, tuple(view.get_shape()), view.get_dtype())

    def read(self, name: str) -> Tensor:
        with _naming(path := self.entries[name].path):
            return self._shards[path].get_tensor(name)

    def error(self, name: str, problem: str) -> BadFileError:
        return BadFileError(f"{self.entries[name].path}: {name} {problem}")
