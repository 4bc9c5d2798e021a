"""Tells what kind of source `--shapes` names."""

import io
import json
import os
import re
from collections.abc import Iterable, Sequence
from itertools import islice
from pathlib import Path

from genai_ops.bench.shapes import experts, hipblaslt, models, presets, tables
from genai_ops.bench.shapes.entries import Entry, MoeEntry, ShapeError, parse_mnk
from genai_ops.runtime.files import BadFileError, read_limited

LARGEST_MIB, MOST_ROWS = 16, 200_000


def _text_of(path: Path, read: list[Path]) -> str:
    """Reads a shape file as text, and lists it in `read`."""
    read.append(path)
    data = read_limited(path, LARGEST_MIB)
    if data.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"\x1f\x8b")):
        raise ShapeError("it is a workbook or an archive; save it as CSV")
    # Only labels can hold anything but ASCII, so a wrong guess harms no size.
    return data.decode(json.detect_encoding(data), errors="replace")


def _entries_in(
    path: Path, read: list[Path], tokens: Sequence[int], of_experts: bool
) -> Iterable[Entry | MoeEntry]:
    lines = io.StringIO(_text_of(path, read), newline=None).readlines()
    # Text pasted from a page may bring a code fence, and files that were joined have a BOM each.
    rows = ["\n" if line.lstrip().startswith("```") else line.lstrip("\ufeff") for line in lines]
    lines = ["\n" if line.lstrip().startswith("//") else line for line in rows]  # As in JSONC.
    text = "".join(lines)
    if re.match(r'\s*\{\s*["}]', text) and ('"model_type"' in text or not hipblaslt.is_yaml(text)):
        try:
            return (models.experts_from_config if of_experts else models.from_config)(
                json.loads(text), tokens
            )
        except json.JSONDecodeError as error:
            raise tables.at_line(error.lineno, f"it is not JSON: {error.msg}") from None
    if header := tables.find_header(lines, experts.COLUMNS):
        return experts.from_table(rows, *header)
    header = tables.find_header(lines)
    if header and tables.is_hipblaslts_log(lines[header[0]]):
        return hipblaslt.from_log(lines, header)
    if hipblaslt.has_commands(text):
        return hipblaslt.from_commands(lines)
    if tables.is_tunable_op(text):
        return tables.from_tunable_op(lines)
    if header and not (lines[header[0]].lstrip().startswith("#") and hipblaslt.is_yaml(text)):
        return tables.from_table(rows, *header)
    if hipblaslt.is_yaml(text):
        return hipblaslt.from_yaml(text, path, lambda included: _text_of(included, read))
    return tables.from_list(lines)


def _from_file(
    path: Path, read: list[Path], tokens: Sequence[int], of_experts: bool
) -> list[Entry | MoeEntry]:
    path = path / "config.json" if path.is_dir() else path
    try:
        entries = list(islice(_entries_in(path, read, tokens, of_experts), MOST_ROWS + 1))
        if not entries:
            raise ShapeError("it holds no shape")
        if len(entries) > MOST_ROWS:
            raise ShapeError(f"it has over {MOST_ROWS:,} shapes")
    except BadFileError as error:
        raise ShapeError(str(error)) from None
    except ValueError as error:
        raise ShapeError(f"{path}: {error}") from None
    except RecursionError:
        raise ShapeError(f"{path}: it is nested too deeply") from None
    return entries


def resolve(
    source: str, tokens: Sequence[int], read: list[Path] | None = None, of_experts: bool = False
) -> list[Entry | MoeEntry]:
    """Of presets, shapes and files, between commas. `tokens` are a model's values of M.

    Every file that it reads is added to `read`. With `of_experts`, a model gives its
    mixture-of-experts layers and not its GEMMs.
    """
    entries: list[Entry | MoeEntry] = []
    for part in [source] if os.path.exists(source) else map(str.strip, source.split(",")):
        if part.lower() in presets.PRESETS and not os.path.isfile(part):
            entries += (presets.experts_of_preset if of_experts else presets.preset)(
                part.lower(), tokens
            )
        elif os.path.exists(path := os.path.expanduser(part)):
            entries += _from_file(Path(path), [] if read is None else read, tokens, of_experts)
        elif shape := parse_mnk(part):
            entries.append(Entry("", shape))
        else:
            raise ShapeError(
                f"{part!r} is no file, no MxNxK as in 16x4096x4096, "
                f"and none of {', '.join(presets.PRESETS)}"
            )
    return entries
