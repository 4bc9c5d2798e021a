"""Shapes of well-known models and tables, by name. They need no transformers."""

from collections.abc import Sequence

from genai_ops.bench.case import Shape
from genai_ops.bench.shapes.entries import Entry, Layer, MoeEntry, experts_for_tokens, for_tokens


def _mlp(hidden: int, inner: int, experts: int = 0) -> list[Layer]:
    prefix = "experts." if experts else ""
    return [
        Layer(f"{prefix}gate_up_proj", 2 * inner, hidden, experts),
        Layer(f"{prefix}down_proj", hidden, inner, experts),
    ]


def _attention(hidden: int, heads: int, kv_heads: int) -> list[Layer]:
    return [
        Layer("qkv_proj", (heads + 2 * kv_heads) * 128, hidden),
        Layer("o_proj", hidden, heads * 128),
    ]


_MODELS = {
    "llama3-8b": _attention(4096, 32, 8) + _mlp(4096, 14336),
    "llama3-70b": _attention(8192, 64, 8) + _mlp(8192, 28672),
    "llama3-405b": _attention(16384, 128, 8) + _mlp(16384, 53248),
    "deepseek-v3": [
        Layer("qkv_a_proj", 2112, 7168),
        Layer("q_b_proj", 24576, 1536),
        Layer("kv_b_proj", 32768, 512),
        Layer("o_proj", 7168, 16384),
        *_mlp(7168, 18432),
        *_mlp(7168, 2048, 256),
    ],
    "qwen3-moe": _attention(4096, 64, 4) + _mlp(4096, 1536, 128),  # Qwen3-235B-A22B.
}
_WIDTHS = {
    "tbe": (4, 24, 32, 36, 64, 72, 96, 124, 128, 252, 256, 320, 384, 508, 512, 576, 768, 1024),
    "tbe-int4": (32, 56, 64, 96, 120, 128, 248, 256, 320, 384, 512, 576, 768, 1024),
}
PRESETS = [*_MODELS, *_WIDTHS]


def experts_of_preset(name: str, tokens: Sequence[int]) -> list[MoeEntry]:
    """Each token of both models that have experts takes 8."""
    return experts_for_tokens(_MODELS.get(name, ()), 8, tokens)


def preset(name: str, tokens: Sequence[int]) -> list[Entry]:
    if name in _WIDTHS:
        return [
            Entry("", Shape(512, rows, dim)) for rows in (2000, 500_000) for dim in _WIDTHS[name]
        ]
    return for_tokens(_MODELS[name], tokens)
