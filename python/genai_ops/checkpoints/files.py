"""A checkpoint's folder: its JSON, and its tensors one at a time."""

import math
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

from torch import Tensor

from genai_ops.runtime.files import BadFileError, read_limited_json

CONFIG, WHOLE, INDEX = "config.json", "model.safetensors", "model.safetensors.index.json"
COMPANIONS = ("tokenizer*", "vocab*", "merges.txt", "*.model", "*.jinja", "special_tokens_map.json",
              "added_tokens.json", "chat_template.json", "*processor_config.json")  # fmt: skip
"""The files of a model's tokenizer and processor."""
WRITER = {"writer": "genai_ops"}
"""In the metadata of the shards and the index that we write."""
_LARGEST_JSON_MIB = 64
_MOST_OPEN_SHARDS = 4


def read_json(path: Path) -> dict[str, Any]:
    found = read_limited_json(path, _LARGEST_JSON_MIB)
    if not isinstance(found, dict):
        raise BadFileError(f"{path}: it is not a JSON object")
    return found


class Entry(NamedTuple):
    path: Path
    shape: tuple[int, ...]
    dtype: str
    """As safetensors spells it."""

    @property
    def nbytes(self) -> int:
        bits = re.search(r"\d+", self.dtype)  # As in BF16 or F8_E4M3. BOOL has none.
        return math.prod(self.shape) * (int(bits[0]) if bits else 8) // 8

    @property
    def is_fp8(self) -> bool:
        return self.dtype.startswith(("F8_E4M3", "F8_E5M2"))

    @property
    def is_float(self) -> bool:
        return self.dtype.startswith(("F", "BF"))


def file_names(variant: str | None) -> tuple[str, str]:
    """WHOLE and INDEX, as transformers names those of a variant such as "fp16"."""
    whole, index = (name.rpartition(".") for name in (WHOLE, INDEX))
    part = f".{variant}" if variant else ""
    return f"{whole[0]}{part}.{whole[2]}", f"{index[0]}{part}.{index[2]}"


@contextmanager
def _naming(path: Path) -> Iterator[None]:
    from safetensors import SafetensorError

    try:
        yield
    except (SafetensorError, OSError) as error:
        try:  # Safetensors hides why the system refuses a file, as for `ulimit -n` or its mode.
            path.open("rb").close()
        except OSError as cause:
            raise BadFileError(f"{path}: {cause.strerror}") from None
        is_unreadable = "os error" in str(error)
        problem = "it cannot be read" if is_unreadable else "it is cut short, or is not safetensors"
        raise BadFileError(f"{path}: {problem}: {error}") from None


def listed_in_the_index(index: Path) -> dict[str, str]:
    """The shard of each tensor."""
    listed = read_json(index).get("weight_map")
    if not isinstance(listed, dict) or not listed:
        raise BadFileError(f"{index}: it has no weight_map")
    for name, file in listed.items():
        # Links are followed, since the hub's cache is made of them.
        if (
            not isinstance(file, str)
            or file.startswith("/")
            or ".." in PurePosixPath(file).parts
            or not file.isprintable()
        ):
            raise BadFileError(f"{index}: it puts {name} in {file!r}, outside its folder")
    return listed


def is_ours(find: Callable[[str], Path | None]) -> bool:
    """Whether we wrote the weights. `find` gives a file of the checkpoint, if it has that."""
    from safetensors import safe_open

    if whole := find(WHOLE):
        with _naming(whole), safe_open(whole, "pt", backend="pread") as shard:
            metadata = shard.metadata()
    else:
        metadata = read_json(index).get("metadata") if (index := find(INDEX)) else None
    return isinstance(metadata, dict) and WRITER.items() <= metadata.items()


def _identity(path: Path) -> tuple[int, ...]:
    status = path.stat()
    return status.st_size, status.st_mtime_ns


class Tensors:
    """Every shard is checked on opening. None stays mapped, so only what is read takes memory."""

    def __init__(
        self, folder: Path, variant: str | None = None, shards: list[Path] | None = None
    ) -> None:
        self.entries: dict[str, Entry] = {}
        self._open: dict[Path, Any] = {}
        """The shards that were used last. A model may have more than a process can hold open."""
        whole, index = file_names(variant)
        is_indexed = not shards and (folder / index).exists()
        listed = listed_in_the_index(folder / index) if is_indexed else {}
        if (folder / whole).exists() and whole not in listed.values():
            listed = {}  # Transformers leaves the index behind when it saves over shards.
        elif not listed and not shards:
            raise BadFileError(
                f"{folder}: it has neither {whole} nor {index}; pickled weights are never read"
            )
        self.shards = shards or sorted({folder / file for file in listed.values() or [whole]})
        if missing := [path for path in self.shards if not path.is_file()]:
            raise BadFileError(f"{missing[0]}: the shard is missing")
        self._identities = {path: _identity(path) for path in self.shards}
        for path in self.shards:
            self._list(path)
        for name, file in listed.items():
            if name not in self.entries:
                raise BadFileError(f"{folder / file}: it lacks {name}, which the index puts there")

    @classmethod
    def holding(cls, files: list[Path]) -> "Tensors":
        """Those that transformers has found. It takes WHOLE for all, even if an index has more."""
        is_whole = [each.name for each in files] == [WHOLE]
        return cls(files[0].parent, shards=None if is_whole else files)

    def __enter__(self) -> "Tensors":
        return self

    def __exit__(self, *_: object) -> None:
        self._open.clear()

    def _opened(self, path: Path, backend: str) -> Any:
        from safetensors import safe_open

        with _naming(path):
            shard = safe_open(path, "pt", backend=backend)
        if _identity(path) != self._identities[path]:
            raise BadFileError(f"{path}: it was replaced while the model was being read")
        return shard

    def _shard(self, path: Path) -> Any:
        if (shard := self._open.pop(path, None)) is None:
            if len(self._open) == _MOST_OPEN_SHARDS:
                del self._open[next(iter(self._open))]
            shard = self._opened(path, "pread")
        self._open[path] = shard
        return shard

    def _list(self, path: Path) -> None:
        shard = self._shard(path)
        for name in shard.keys():  # noqa: SIM118
            if name in self.entries:
                raise BadFileError(f"{path}: {name} is in {self.entries[name].path.name} too")
            view = shard.get_slice(name)
            self.entries[name] = Entry(path, tuple(view.get_shape()), view.get_dtype())

    def read(self, name: str, part: tuple[int | slice, ...] | None = None) -> Tensor:
        path = self.entries[name].path
        if part is not None:  # Only a mapped file gives a part without reading all the tensor.
            with _naming(path), self._opened(path, "mmap") as mapped:
                return mapped.get_slice(name)[part].clone()
        with _naming(path):
            return self._shard(path).get_tensor(name)

    def error(self, name: str, problem: str) -> BadFileError:
        return BadFileError(f"{self.entries[name].path}: {name} {problem}")
