"""The gated activation ops. `x0` and `x1` share a shape, and a dtype: bf16, fp16 or fp32."""

from torch import Tensor

from genai_ops.ops.fakes import quantized
from genai_ops.ops.registry import op


def moe_modules(*modules: str) -> list[str]:
    """FBGEMM's and MSLK's MoE packages, and these modules of each."""
    packages = ["fbgemm_gpu.experimental.gen_ai.moe", "mslk.moe"]
    return packages + [f"{package}.{module}" for package in packages for module in modules]


_MOE_MODULES = moe_modules("activation")


@op(lambda a: a.x0.new_empty(a.x0.shape), upstream=_MOE_MODULES)
def silu_mul(x0: Tensor, x1: Tensor, valid_token_count: Tensor | None = None) -> Tensor:
    """`silu(x0) * x1`, computed in fp32 and rounded once to the inputs' dtype.

    Rows from `valid_token_count` on are not read, and become zeros.
    """


@op(lambda a: quantized(a.x0, a.x0.shape[:-1]), upstream=_MOE_MODULES)
def silu_mul_quant(
    x0: Tensor, x1: Tensor, scale_ub: Tensor | None = None, valid_token_count: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """`silu_mul`, quantized from fp32 with a scale for each row. Returns the codes and the scales.

    `scale_ub` holds one value that caps each row's largest magnitude.
    """
