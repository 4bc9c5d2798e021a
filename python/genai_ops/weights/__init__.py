"""Quantized weights as plain tensors, for an engine that loads them itself."""

from genai_ops.weights.recipes import QuantizedWeight
from genai_ops.weights.shards import concatenate, empty, quantize, shard, unbind

__all__ = ["QuantizedWeight", "concatenate", "empty", "quantize", "shard", "unbind"]
