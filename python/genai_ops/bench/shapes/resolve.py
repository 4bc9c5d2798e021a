"""Tells what kind of source `--shapes` names."""

import io
import json
import os
import re
from collections.abc import Iterable, Sequence
from itertools import islice
from pathlib import Path

from genai_ops._files import BadFileError, read_limited
from genai_ops.bench.shapes import hipblaslt, models, tables
from genai_ops.bench.shapes.entries import Entry, ShapeError, parse_mnk

LARGEST_MIB, MOST_ROWS = 16, 200_000


def _entries_in(text: str, tokens: Sequence[int]) -> Iterable[Entry]:
    lines = io.StringIO(text, newline=None).readlines()
    # Text pasted from a page may bring a code fence, and people comment JSON.
    lines = ["\n" if line.lstrip().startswith(("```", "//")) else line for line in lines]
    text = "".join(lines)
    if re.match(r'\s*\{\s*["}]', text):
        try:
            return models.from_config(json.loads(text), tokens)
        except json.JSONDecodeError as error:
            raise tables.at_line(error.lineno, f"it is not JSON: {error.msg}") from None
    if hipblaslt.has_commands(text):
        return hipblaslt.from_commands(lines)
    if tables.is_tunable_op(text):
        return tables.from_tunable_op(lines)
    if header := tables.find_header(lines):
        return tables.from_table(lines, *header)
    return hipblaslt.from_yaml(text) if hipblaslt.is_yaml(text) else tables.from_list(lines)


def _from_file(path: Path, tokens: Sequence[int]) -> list[Entry]:
    path = path / "config.json" if path.is_dir() else path
    try:
        data = read_limited(path, LARGEST_MIB)
        if data.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"\x1f\x8b")):
            raise ShapeError("it is a workbook or an archive; save it as CSV")
        # Only labels can hold anything but ASCII, so a wrong guess harms no size.
        text = data.decode(json.detect_encoding(data), errors="replace")
        entries = list(islice(_entries_in(text, tokens), MOST_ROWS + 1))
        if not 0 < len(entries) <= MOST_ROWS:
            raise ShapeError(
                f"it has over {MOST_ROWS:,} shapes" if entries else "it holds no shape"
            )
    except BadFileError as error:
        raise ShapeError(str(error)) from None
    except ValueError as error:
        raise ShapeError(f"{path}: {error}") from None
    except RecursionError:
        raise ShapeError(f"{path}: it is nested too deeply") from None
    return entries


def resolve(source: str, tokens: Sequence[int]) -> list[Entry]:
    """Of presets, shapes and files, between commas. `tokens` are a model's values of M."""
    entries = []
    for part in [source] if os.path.exists(source) else map(str.strip, source.split(",")):
        if part.lower() in models.PRESETS and not os.path.isfile(part):
            entries += models.preset(part.lower(), tokens)
        elif os.path.exists(part):
            entries += _from_file(Path(part), tokens)
        elif shape := parse_mnk(part):
            entries.append(Entry("", shape))
        else:
            raise ShapeError(
                f"{part!r} is no file, no MxNxK as in 16x4096x4096, "
                f"and none of {', '.join(models.PRESETS)}"
            )
    return entries
