"""Modules that run on the FP8 kernels."""

from genai_ops.nn._recipes import RECIPES
from genai_ops.nn.experts import Fp8Experts
from genai_ops.nn.linear import Fp8Linear

__all__ = ["RECIPES", "Fp8Experts", "Fp8Linear"]
