"""Every case, by the name that `genai-ops bench --op` takes."""

from collections.abc import Callable
from functools import partial

from genai_ops.bench import gemm_cases, quantize_cases
from genai_ops.bench.case import Case, Shape
from genai_ops.nn import RECIPES

CASES: dict[str, Callable[[Shape], Case]] = {
    "Fp8Linear": gemm_cases.fp8_linear,
    **{
        f"Fp8Linear-{recipe}": partial(gemm_cases.fp8_linear, recipe=recipe)
        for recipe in RECIPES
        if recipe != "rowwise"
    },
    "f8f8bf16_rowwise": gemm_cases.rowwise,
    "bf16f8bf16_rowwise": gemm_cases.weight_only,
    "bf16bf16bf16": gemm_cases.dense,
    "f8f8bf16_blockwise": gemm_cases.blockwise,
    "f8f8bf16_groupwise": gemm_cases.groupwise,
    "f8f8bf16_rowwise_grouped_stacked": gemm_cases.grouped_stacked,
    "i8i8bf16": gemm_cases.int8,
    **quantize_cases.CASES,
}
