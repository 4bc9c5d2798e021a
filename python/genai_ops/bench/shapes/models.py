"""The GEMMs of a transformer, from its Hugging Face config, and the presets."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from genai_ops.bench.case import Shape
from genai_ops.bench.shapes.entries import Entry, ShapeError, size


def _llama(hidden: int, intermediate: int, heads: int) -> dict[str, int]:
    return {
        "hidden_size": hidden,
        "intermediate_size": intermediate,
        "num_attention_heads": heads,
        "num_key_value_heads": 8,
    }


_CONFIGS = {
    "llama3-8b": _llama(4096, 14336, 32),
    "llama3-70b": _llama(8192, 28672, 64),
    "llama3-405b": _llama(16384, 53248, 128),
    "deepseek-v3": {
        "hidden_size": 7168,
        "intermediate_size": 18432,
        "num_attention_heads": 128,
        "q_lora_rank": 1536,
        "kv_lora_rank": 512,
        "qk_nope_head_dim": 128,
        "qk_rope_head_dim": 64,
        "v_head_dim": 128,
        "moe_intermediate_size": 2048,
        "n_routed_experts": 256,
        "first_k_dense_replace": 3,
    },
    # Qwen3-235B-A22B.
    "qwen3-moe": {
        "hidden_size": 4096,
        "num_attention_heads": 64,
        "num_key_value_heads": 4,
        "head_dim": 128,
        "moe_intermediate_size": 1536,
        "num_experts": 128,
    },
}
_WIDTHS = {
    "tbe": (4, 24, 32, 36, 64, 72, 96, 124, 128, 252, 256, 320, 384, 508, 512, 576, 768, 1024),
    "tbe-int4": (32, 56, 64, 96, 120, 128, 248, 256, 320, 384, 512, 576, 768, 1024),
}
PRESETS = [*_CONFIGS, *_WIDTHS]
_UNGATED = {
    "gpt2",
    "gpt_neox",
    "gptj",
    "opt",
    "bloom",
    "falcon",
    "bert",
    "roberta",
    "phi",
    "starcoder2",
    "gpt_bigcode",
}


def _layers(config: Mapping[str, Any]) -> Iterator[tuple[str, int, int, int]]:
    """Each one's name, N, K and number of experts. Projections of the same input are fused."""

    def get(*names: str, default: int | None = None) -> int:
        for name in names:
            if config.get(name) not in (None, 0):
                return size(config[name], name)
        if default is None:
            raise ShapeError(f"it has no {names[0]}, so it is not a transformer's config")
        return default

    hidden, heads = get("hidden_size", "n_embd", "d_model"), get("num_attention_heads", "n_head")
    if rank := get("kv_lora_rank", default=0):
        plain, rotary, value = (get(f"{name}_head_dim") for name in ("qk_nope", "qk_rope", "v"))
        q_rank = get("q_lora_rank", default=0)
        yield "qkv_a_proj", q_rank + rank + rotary, hidden, 0
        yield "q_b_proj", heads * (plain + rotary), q_rank or hidden, 0
        yield "kv_b_proj", heads * (plain + value), rank, 0
    else:
        value = get("head_dim", default=max(hidden // heads, 1))
        shared = get("num_key_value_heads", default=1 if config.get("multi_query") else heads)
        yield "qkv_proj", (heads + 2 * shared) * value, hidden, 0
    yield "o_proj", hidden, heads * value, 0

    is_gated = str(config.get("model_type")) not in _UNGATED
    dense = ("intermediate_size", "n_inner", "ffn_dim")
    experts = get("n_routed_experts", "num_local_experts", "num_experts", default=0)
    widths = (
        [("", get(*dense, default=None if is_gated else 4 * hidden), 0)]
        if not experts or config.get("first_k_dense_replace") or config.get("mlp_only_layers")
        else []
    )
    if experts:
        widths.append(("experts.", get("moe_intermediate_size", *dense), experts))
    for prefix, width, groups in widths:
        yield (
            prefix + ("gate_up_proj" if is_gated else "up_proj"),
            (1 + is_gated) * width,
            hidden,
            groups,
        )
        yield prefix + "down_proj", hidden, width, groups


def from_config(config: Any, tokens: Sequence[int]) -> list[Entry]:
    if isinstance(config, dict) and isinstance(config.get("text_config"), dict):
        config = config["text_config"]
    if not isinstance(config, dict):
        raise ShapeError("it is not a transformer's config")
    return [
        Entry(name, Shape(m, n, k), groups)
        for name, n, k, groups in _layers(config)
        for m in tokens
    ]


def preset(name: str, tokens: Sequence[int]) -> list[Entry]:
    if name in _WIDTHS:
        return [
            Entry("", Shape(512, rows, dim)) for rows in (2000, 500_000) for dim in _WIDTHS[name]
        ]
    return from_config(_CONFIGS[name], tokens)
