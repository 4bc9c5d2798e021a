"""Shape files with rows and columns: AITER's, the CUTLASS profiler's, and PyTorch TunableOp's."""

import csv
import re
from collections.abc import Iterator

from genai_ops.bench.case import Shape
from genai_ops.bench.shapes.entries import Entry, ShapeError, parse_mnk, size

_GROUPS = ("b", "batch", "batch_count", "g", "groups")
_LABELS = ("label", "name", "layer")
_TUNABLE_OP = re.compile(r"\w*TunableOp\w*", re.I)


def at_line(number: int, error: object) -> ShapeError:
    return ShapeError(f"line {number}: {error}")


def _is_comment(cell: str) -> bool:
    """A spreadsheet's errors start with the same sign."""
    return cell.startswith("#") and not re.fullmatch(r"#(N/A|[A-Z/0]+[!?]|##+)", cell)


def _rows(lines: list[str], first: int, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    """Those from line `first` on that hold anything, each with the number of its last line."""
    reader = csv.reader(lines[first:], delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        for row in reader:
            cells = [cell.strip() for cell in row]
            while cells and not cells[-1]:
                cells.pop()
            if cells and not _is_comment(cells[0]) and not re.fullmatch("[-:=]+", "".join(cells)):
                yield first + reader.line_num, cells
    except csv.Error as error:
        raise at_line(first + reader.line_num, error) from None


def _names(cells: list[str]) -> list[str]:
    return [re.sub("[ -]+", "_", cell.strip().strip("\"' ").lower()) for cell in cells]


def find_header(lines: list[str]) -> tuple[int, str] | None:
    """The index of the line that names M, N and K, and the delimiter."""
    for index, line in enumerate(lines[:1000]):
        for delimiter in ",;\t| ":
            names = _names(line.split(delimiter))
            if {"m", "n", "k"} <= set(names) and (delimiter != " " or len(line.split()) <= 4):
                return index, delimiter
    return None


def from_table(lines: list[str], first: int, delimiter: str) -> Iterator[Entry]:
    if delimiter == " ":
        lines = [line.strip() + "\n" for line in lines]
    rows = _rows(
        [line.lstrip("# ") if i == first else line for i, line in enumerate(lines)],
        first,
        delimiter,
    )
    header_line, header = next(rows)
    names = _names(header)
    if any(names.count(name) != 1 for name in "mnk"):
        raise at_line(header_line, "each of M, N and K must head one column")
    # hipblaslt-bench prints this column, and its matrices are column-major.
    order = "nmk" if any(name.endswith("transa") for name in names) else "mnk"
    for number, cells in rows:
        if _names(cells) == names:
            continue
        row = dict(zip(names, cells, strict=False))
        try:
            if len(cells) > len(names):
                raise ShapeError(f"it has {len(cells)} cells, but the header has {len(names)}")
            if re.fullmatch(r"(?i)((grand |sub)?totals?|sum|average):?", next(filter(None, cells))):
                raise ShapeError("it is a total, and not a shape; delete it")
            shape = Shape(*(size(row.get(name, ""), name.upper()) for name in order))
            groups = next((size(row[name], name) for name in _GROUPS if row.get(name)), 0)
        except ShapeError as error:
            raise at_line(number, error) from None
        yield Entry(next((row[name] for name in _LABELS if row.get(name)), ""), shape, groups)


def is_tunable_op(text: str) -> bool:
    return bool(re.search(r"(?im)TunableOp\w*[\W]+[nt]{2}_[0-9]", text))


def from_tunable_op(lines: list[str]) -> Iterator[Entry]:
    """Its matrices are column-major, so the first size is our N."""
    for number, line in enumerate(lines, 1):
        op, key = _TUNABLE_OP.search(line), re.search(r"(?i)\b[nt]{2}_(\w*)", line)
        if not key and not (op and op[0].lower() != "tunableop" and re.match(r"\W*" + op[0], line)):
            continue  # A Validator row, or a title.
        try:
            if not (
                found := key and re.match(r"(?i)(\d+)_(\d+)_(\d+)(?:_B_(\d+))?(?:_|$)", key[1])
            ):
                raise ShapeError("it has no key like tn_3072_48_1024")
            n, m, k = (size(found[i], name) for i, name in enumerate("mnk", 1))
            yield Entry(op[0] if op else "", Shape(m, n, k), size(found[4], "B") if found[4] else 0)
        except ShapeError as error:
            raise at_line(number, error) from None


def from_list(lines: list[str]) -> Iterator[Entry]:
    """One MxNxK on each line, as --list-shapes prints them."""
    for number, line in enumerate(lines, 1):
        text = line.partition("#")[0].strip(' \t\r\n,;"\xa0')
        try:
            if text and not (shape := parse_mnk(text)):
                raise ShapeError(
                    f"{text[:40]!r} is not MxNxK, and no line is a header with M, N and K"
                )
        except ShapeError as error:
            raise at_line(number, error) from None
        if text and shape:
            yield Entry("", shape)
