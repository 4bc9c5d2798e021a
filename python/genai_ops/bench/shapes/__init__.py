"""Shapes from a preset, from MxNxK, or from a file."""

from genai_ops.bench.shapes.entries import Entry, MoeEntry, ShapeError
from genai_ops.bench.shapes.presets import PRESETS, preset
from genai_ops.bench.shapes.resolve import resolve

__all__ = ["PRESETS", "Entry", "MoeEntry", "ShapeError", "preset", "resolve"]
