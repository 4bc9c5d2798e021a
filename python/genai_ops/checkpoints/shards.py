"""Writes safetensors shards a tensor at a time. The library would want a whole shard in memory."""

import json
import math
from collections.abc import Iterable, Mapping
from functools import cache
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from genai_ops.checkpoints.files import INDEX, WHOLE, WRITER

DEFAULT_SHARD_BYTES = 2 << 30


@cache
def _name_of(dtype: torch.dtype) -> str:
    from safetensors.torch import save

    return json.loads(save({"": torch.empty(0, dtype=dtype)})[8:])[""]["dtype"]


class Spec(NamedTuple):
    """What a header says of a tensor."""

    dtype: str
    shape: tuple[int, ...]
    nbytes: int

    @classmethod
    def of(cls, dtype: torch.dtype, shape: Iterable[int]) -> "Spec":
        shape = tuple(shape)
        return cls(_name_of(dtype), shape, math.prod(shape) * dtype.itemsize)


def _in_shards(specs: Mapping[str, Spec], most_bytes: int) -> list[list[str]]:
    shards: list[list[str]] = [[]]
    size = 0
    for name, spec in specs.items():
        if shards[-1] and size + spec.nbytes > most_bytes:
            shards.append([])
            size = 0
        shards[-1].append(name)
        size += spec.nbytes
    return shards


def _write_header(path: Path, specs: Mapping[str, Spec]) -> dict[str, int]:
    """Returns where each tensor goes in the file."""
    header: dict[str, object] = {"__metadata__": {"format": "pt"} | WRITER}
    starts, end = {}, 0
    # The widest elements go first, so that every tensor is aligned when the file is mapped.
    for name in sorted(
        specs, key=lambda name: -specs[name].nbytes // max(math.prod(specs[name].shape), 1)
    ):
        dtype, shape, nbytes = specs[name]
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [end, end + nbytes]}
        starts[name], end = end, end + nbytes
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    path.write_bytes(len(text).to_bytes(8, "little") + text)
    return {name: 8 + len(text) + start for name, start in starts.items()}


def write_shards(
    folder: Path, specs: Mapping[str, Spec], tensors: Iterable[tuple[str, Tensor]], most_bytes: int
) -> None:
    """`tensors` gives each of `specs` once, in any order."""
    shards = _in_shards(specs, most_bytes)
    places: dict[str, tuple[str, int]] = {}
    for number, names in enumerate(shards, 1):
        file = f"model-{number:05}-of-{len(shards):05}.safetensors" if len(shards) > 1 else WHOLE
        starts = _write_header(folder / file, {name: specs[name] for name in names})
        places |= {name: (file, start) for name, start in starts.items()}
    if len(shards) > 1:
        index = {
            "metadata": {"total_size": sum(spec.nbytes for spec in specs.values())} | WRITER,
            "weight_map": {name: places[name][0] for name in specs},
        }
        (folder / INDEX).write_text(json.dumps(index, indent=2) + "\n")
    for name, tensor in tensors:
        file, start = places.pop(name)
        if tensor.nbytes != specs[name].nbytes:
            raise RuntimeError(f"{name} changed its size while it was being saved")
        if tensor.numel():
            with (folder / file).open("r+b") as shard:
                shard.seek(start)
                shard.write(
                    tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data
                )
        del tensor  # Before the next one is made.
    if places:
        raise RuntimeError(f"{next(iter(places))} went missing while it was being saved")
