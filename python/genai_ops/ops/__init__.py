"""The ops. Importing a module declares its ops, and makes the public ones members of this one."""

from typing import TYPE_CHECKING

from genai_ops.ops import (
    activation,
    bucketize,
    fnuz,
    gemm,
    grouped,
    int4,
    linear,
    lookup,
    microscaled,
    mixed_linear,
    quantize,
)
from genai_ops.ops.registry import FUNCTIONS

if TYPE_CHECKING:
    from genai_ops.ops.activation import *
    from genai_ops.ops.bucketize import *
    from genai_ops.ops.fnuz import *
    from genai_ops.ops.gemm import *
    from genai_ops.ops.grouped import *
    from genai_ops.ops.int4 import *
    from genai_ops.ops.microscaled import *
    from genai_ops.ops.quantize import *

_PUBLIC = FUNCTIONS | {"ck_preshuffle": gemm.ck_preshuffle, "to_fnuz": fnuz.to_fnuz}
globals().update(_PUBLIC, __all__=list(_PUBLIC))
