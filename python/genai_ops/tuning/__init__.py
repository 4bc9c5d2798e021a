"""Choosing among a back end's kernels by timing them, and remembering the choice."""
