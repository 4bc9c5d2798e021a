"""hipblaslt-bench's command lines and YAML. Its matrices are column-major, so its m is our N."""

import re
from collections.abc import Iterator
from itertools import product
from typing import Any

from genai_ops.bench.case import Shape
from genai_ops.bench.shapes.entries import Entry, ShapeError, size
from genai_ops.bench.shapes.tables import at_line

_COMMAND = re.compile(r"(?i)hipblaslt-bench[\"']?\s+[-–—]")


def has_commands(text: str) -> bool:
    return bool(_COMMAND.search(text.replace("\\\n", "")))


def from_commands(lines: list[str]) -> Iterator[Entry]:
    """Other lines of the log are passed over."""
    command = ""
    for number, line in enumerate(lines, 1):
        command += line.rstrip().removesuffix("\\") + " "
        if line.rstrip().endswith("\\") and number < len(lines):
            continue
        if _COMMAND.search(command) and not command.lstrip().startswith("#"):
            options = dict(
                re.findall(
                    r"(?<!\S)[-–—]+(?:size)?([mnk]|batch_count)(?:=|\s+)(\S*)",
                    command.replace('"', " "),
                )
            )
            try:
                n, m, k = (
                    size(options.get(name, "missing").rstrip(",;"), f"-{name}") for name in "mnk"
                )
                groups = size(options.get("batch_count", "1").rstrip(",;"), "--batch_count")
            except ShapeError as error:
                raise at_line(number, error) from None
            yield Entry("", Shape(m, n, k), groups)
        command = ""


def is_yaml(text: str) -> bool:
    return all(re.search(rf"(?i)(?<!\w)[\"']?{name}[\"']?\s*:", text) for name in "mnk")


def from_yaml(text: str) -> Iterator[Entry]:
    """Every mapping with M, N and K. Lists of sizes give all their combinations."""
    import yaml  # Only these files need it.

    seen: set[int] = set()

    def walk(node: Any) -> Iterator[Entry]:
        if id(node) in seen or isinstance(node, yaml.ScalarNode):
            return
        seen.add(id(node))  # An alias may repeat a node any number of times.
        if isinstance(node, yaml.SequenceNode):
            for item in node.value:
                yield from walk(item)
            return
        fields = {str(key.value).lower(): value for key, value in node.value}
        if fields.keys().isdisjoint("mnk"):
            for value in fields.values():
                yield from walk(value)
            return
        try:
            if any(str(key.value).isdigit() for key, _ in node.value):
                raise ShapeError("a comma splits a number; write digits only")
            sizes = [sizes_in(fields.get(name), name.upper()) for name in "mnk"]
            counts = (
                sizes_in(fields["batch_count"], "batch_count") if "batch_count" in fields else [0]
            )
        except ShapeError as error:
            raise at_line(node.start_mark.line + 1, error) from None
        label = fields["name"].value if isinstance(fields.get("name"), yaml.ScalarNode) else ""
        for n, m, k, groups in product(*sizes, counts):
            yield Entry(label, Shape(m, n, k), groups)

    def sizes_in(node: Any, name: str) -> list[int]:
        items = node.value if isinstance(node, yaml.SequenceNode) and node.value else [node]
        return [
            size(item.value if isinstance(item, yaml.ScalarNode) else "missing", name)
            for item in items
        ]

    try:
        for document in list(yaml.compose_all(text, yaml.SafeLoader)):
            yield from walk(document)
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        problem = f"it is not YAML: {getattr(error, 'problem', error)}"
        raise at_line(mark.line + 1, problem) if mark else ShapeError(problem) from None
