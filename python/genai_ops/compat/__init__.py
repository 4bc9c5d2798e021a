"""Shims for callers: of FBGEMM, MSLK and TorchRec, and of our own old names."""

from genai_ops.compat.torchrec import install_in_torchrec
from genai_ops.compat.upstream import install

__all__ = ["install", "install_in_torchrec"]
