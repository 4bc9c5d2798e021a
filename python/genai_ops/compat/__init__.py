"""Shims for callers: of FBGEMM, MSLK, TorchRec, transformers and PEFT, and of our own old names."""

from genai_ops.compat.torchrec import install_in_torchrec
from genai_ops.compat.transformers import install_in_transformers
from genai_ops.compat.upstream import install

__all__ = ["install", "install_in_torchrec", "install_in_transformers"]
