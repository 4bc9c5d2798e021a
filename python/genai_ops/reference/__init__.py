"""A slow, obvious torch version of every op. Tests compare against these; no op falls back to them.

They take the ops' arguments, and check only that each tensor has its memory.
"""

from typing import TYPE_CHECKING

from genai_ops.reference import (
    activation,
    bucketize,
    gemm,
    grouped,
    int4,
    microscaled,
    microscaled_quantize,
    moe,
    quantize,
    routing,
)
from genai_ops.reference._registry import REFERENCES as _REFERENCES
from genai_ops.reference.linear import quantized_linear as quantized_linear

if TYPE_CHECKING:  # Each reference has its op's signature.
    from genai_ops.ops import *

globals().update(_REFERENCES, __all__=sorted(_REFERENCES))
