"""Shape files with rows and columns: AITER's, the CUTLASS profiler's, and PyTorch TunableOp's."""

import csv
import re
import warnings
from collections.abc import Iterator, Sequence
from itertools import zip_longest

from genai_ops.bench.case import Shape
from genai_ops.bench.shapes.entries import Entry, ShapeError, parse_mnk, size

_GROUPS = ("batch_count", "batch", "groups", "g", "b")
_LABELS = ("label", "name", "layer")
_OPERAND_TYPE = re.compile(r"(?i)(torch\.)?(b?f|fp|float|bfloat|u?int|[ise])\d|half|float")
_TUNABLE_OP = re.compile(r"(?i)\b\w{0,100}TunableOp\w{0,200}")
_MNK = ("m", "n", "k")
_RUN_NUMBER = re.compile(r"^\W{0,9}\[\d{1,9}\]:")
"""hipblaslt-bench starts each header with one."""


def at_line(number: int, error: object) -> ShapeError:
    return ShapeError(f"line {number}: {error}")


def _is_comment(
    number: int, line: str, cells: list[str], names: list[str], needed: Sequence[str]
) -> bool:
    """A spreadsheet's errors start with the same sign, and so may a label, as in `#1 qkv`."""
    if not cells[0].startswith(("#", "//")) or re.fullmatch(r"#(N/A|[A-Z/0]+[!?]|##+)", cells[0]):
        return False
    sizes = [cell for name, cell in zip(names, cells, strict=False) if name in needed]
    has_sizes = len(sizes) >= 3 and all(each[:1].isdigit() for each in sizes)
    if names[0] in (*needed, *_GROUPS) or not has_sizes:
        return True
    if is_spaced := line.lstrip().startswith(("# ", "// ")):
        warnings.warn(
            f"line {number} is taken for a comment; if {cells[0][:40]!r} is its label, quote it",
            stacklevel=1,
        )
    return is_spaced


def _rows(lines: list[str], first: int, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    """Those from line `first` on that hold anything, each with the number of its last line."""
    reader = csv.reader(lines[first:], delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        for row in reader:
            cells = [cell.strip() for cell in row]
            while cells and not cells[-1]:
                cells.pop()
            if cells and not re.fullmatch("[-:=]+", "".join(cells)):
                yield first + reader.line_num, cells
    except csv.Error as error:
        raise at_line(first + reader.line_num, error) from None


def _names(cells: list[str]) -> list[str]:
    cells = [_RUN_NUMBER.sub("", cell).strip().strip("\"' ") for cell in cells]
    return [re.sub("[ -]+", "_", cell.lower()) for cell in cells]


def is_hipblaslts_log(header: str) -> bool:
    return bool(_RUN_NUMBER.match(header)) or "hipblaslt-gflops" in header.lower()


def _results_only(lines: list[str], delimiter: str) -> list[str]:
    """Blanks what hipblaslt-bench prints between its results. A result follows each header."""
    kept, follows_a_header = [], False
    for line in lines:
        is_kept = follows_a_header or is_hipblaslts_log(line) or line.count(delimiter) >= 6
        kept.append(line if is_kept else "\n")
        if line.strip():
            follows_a_header = is_hipblaslts_log(line)
    return kept


def find_header(lines: list[str], needed: Sequence[str] = _MNK) -> tuple[int, str] | None:
    """The index of the line that names these columns, and the delimiter."""
    may_be_one = re.compile(rf"(?i)\b{needed[-1]}\b(?!:)")
    for index, line in enumerate(lines):  # A tool's log may come first.
        for delimiter in ",;\t| " if may_be_one.search(line) else "":
            is_no_sentence = delimiter != " " or len(line.split()) <= len(needed) + 1
            if set(needed) <= set(_names(line.split(delimiter))) and is_no_sentence:
                return index, delimiter
    return None


def named_rows(
    lines: list[str], first: int, delimiter: str, needed: Sequence[str]
) -> Iterator[tuple[int, dict[str, str]]]:
    """Each row's cells by their columns, with its line's number. The header is line `first`."""
    if delimiter == " ":
        lines = [line.strip() + "\n" for line in lines]
    uncommented = [line.lstrip("# ") if i == first else line for i, line in enumerate(lines)]
    names: list[str] = []
    for number, cells in _rows(uncommented, first, delimiter):
        # Files that were joined have a header each, whose columns may differ.
        may_be_a_header = needed[-1] in cells or needed[-1].upper() in cells
        if not names or (may_be_a_header and set(needed) <= set(_names(cells))):
            names = _names([cells[0].lstrip("# "), *cells[1:]])
            if any(names.count(name) != 1 for name in needed):
                listed = "M, N and K" if needed == _MNK else ", ".join(needed)
                raise at_line(number, f"each of {listed} must head one column")
        elif _is_comment(number, lines[number - 1], cells, names, needed):
            continue
        elif len(cells) > len(names):
            raise at_line(number, f"it has {len(cells)} cells, but the header has {len(names)}")
        elif re.fullmatch(r"(?i)((grand |sub)?totals?|sum|average):?", next(filter(None, cells))):
            raise at_line(number, "it is a total, and not a shape; delete it")
        else:
            yield number, dict(zip_longest(names, cells, fillvalue=""))


def label_of(row: dict[str, str]) -> str:
    return next((row[name] for name in _LABELS if row.get(name)), "")


def from_table(lines: list[str], first: int, delimiter: str) -> Iterator[Entry]:
    if is_hipblaslts_log(lines[first]):
        lines = _results_only(lines, delimiter)
    for number, row in named_rows(lines, first, delimiter, _MNK):
        # hipblaslt-bench prints this column, and its matrices are column-major.
        order = "nmk" if any(name.endswith("transa") for name in row) else "mnk"
        # In the CUTLASS profiler's output, A and B are the operands' types.
        counts = [name for name in _GROUPS if row.get(name) and (name != "b" or "a" not in row)]
        if counts[:1] == ["b"] and _OPERAND_TYPE.match(row["b"]):
            counts = []
        try:
            shape = Shape(*(size(row[name], name.upper()) for name in order))
            groups = size(row[counts[0]], counts[0]) if counts else 0
        except ShapeError as error:
            raise at_line(number, error) from None
        yield Entry(label_of(row), shape, groups)


def is_tunable_op(text: str) -> bool:
    return bool(re.search(r"(?i)TunableOp\w{0,200}\W{1,200}[nt]{2}_[0-9]", text))


def from_tunable_op(lines: list[str]) -> Iterator[Entry]:
    """Its matrices are column-major, so the first size is our N."""
    for number, line in enumerate(lines, 1):
        op, key = _TUNABLE_OP.search(line), re.search(r"(?i)\b[nt]{2}_(\w*)", line)
        starts_with_op = op and not re.search(r"\w", line[: op.start()])
        if not key and not (op and starts_with_op and op[0].lower() != "tunableop"):
            continue  # A Validator row, or a title.
        try:
            found = key and re.match(r"(?i)(\d+)_(\d+)_(\d+)(?:_B_(\d+))?(?:_|$)", key[1])
            if not found:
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
