"""Tiny transformers models, and what their FP8 layers should compute."""

import copy

import pytest
import torch

from genai_ops.nn import QuantizedExperts, QuantizedLinear
from support import BF16, E4M3

_SIZES = {
    "vocab_size": 100,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
}
_EXPERTS = {
    "Qwen3Moe": {"num_experts": 4, "moe_intermediate_size": 160},
    "Mixtral": {"num_local_experts": 4},
    "DeepseekV3": {
        "n_routed_experts": 4,
        "moe_intermediate_size": 160,
        "first_k_dense_replace": 1,
        "n_group": 1,
        "topk_group": 1,
        "q_lora_rank": 32,
        "kv_lora_rank": 32,
    },
}
MOE_FAMILIES = tuple(_EXPERTS)
"""Their experts are gated, with no bias, and are stored one by one."""
_EXPERTS |= {
    "Llama4": {"num_local_experts": 4, "intermediate_size_mlp": 64, "head_dim": 16},
    "GraniteMoe": {"num_local_experts": 4},
    "NemotronH": {
        "n_routed_experts": 4,
        "moe_intermediate_size": 96,
        "moe_shared_expert_intermediate_size": 64,
        "layers_block_type": ["attention", "moe"],
        "head_dim": 16,
    },
    "GptOss": {"num_local_experts": 4, "head_dim": 16},
}
EVERY_KIND_OF_EXPERTS = tuple(_EXPERTS)


def tiny(family="Llama", **options):
    transformers = pytest.importorskip("transformers")  # `make gpu-check` does not need it.
    if family in _EXPERTS:
        options = _EXPERTS[family] | {"num_experts_per_tok": 2} | options
    config = getattr(transformers, f"{family}{'Text' * (family == 'Llama4')}Config")(
        **_SIZES | {"num_key_value_heads": 4} | options
    )
    return getattr(transformers, f"{family}ForCausalLM")(config).eval()


def tiny_moe(family, **options):
    """Its experts are large enough to decide its logits, and their biases are not zeros."""
    model = tiny(family, **options)
    for name, weight in model.named_parameters():
        if ".experts." in name:
            weight.data.normal_(0, 0.15)
    return model


def widened(model, floats):
    """A copy of `floats`, with the weights that the quantized `model` stands for."""
    twin = copy.deepcopy(floats)
    for name, weight in dequantized(model):
        twin.get_parameter(name).data.copy_(weight)
    return twin


def dequantized(model):
    """By their names in the float model."""
    for name, layer in model.named_modules():
        if isinstance(layer, QuantizedLinear):
            weight = layer.dequantize()
            yield f"{name}.weight", weight.T if layer.was_transposed else weight
        elif isinstance(layer, QuantizedExperts):
            for stack, parts in layer.kind.stacks.items():
                weights = [getattr(layer, each).dequantize() for each in parts]
                yield f"{name}.{stack}", layer.kind.joined(weights)


def save_tokenizer(folder, size=100):
    """Its words are w0, w1 and so on."""
    import tokenizers
    import transformers

    words = tokenizers.models.WordLevel({f"w{i}": i for i in range(size)}, "w0")
    tokenizer = tokenizers.Tokenizer(words)
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)


def names_of(model, kind):
    return [name for name, module in model.named_modules() if type(module) is kind]


def logits(model):
    with torch.no_grad():
        return model(torch.arange(3, 90, 7)[None]).logits.float()


def files_in(folder):
    return {
        path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()
    }


def distance(actual, expected):
    return float((actual.float() - expected.float()).norm() / expected.float().norm())


def cosine(actual, expected):
    return float(torch.cosine_similarity(actual.double().flatten(), expected.double().flatten(), 0))


def through_fp8(x, scale):
    return (x.float() / scale).clamp(-448, 448).to(E4M3).float() * scale


def by_blocks(x, down, along, cap=None):
    """The scale of each element, for blocks of that size."""
    scale = torch.empty(x.shape)
    for row in range(0, len(x), down):
        for column in range(0, x.shape[1], along):
            block = slice(row, row + down), slice(column, column + along)
            scale[block] = x[block].float().abs().max().clamp(1 / 512, cap) / 448
    return scale


def reference_linear(recipe, weight, x):
    x_block, w_block = ((1, 128), (128, 128)) if recipe == "groupwise" else ((1, 9999),) * 2
    pairs = (x.flatten(0, -2), x_block), (weight.detach(), w_block)
    y = torch.nn.functional.linear(
        *(through_fp8(each, by_blocks(each, *block)) for each, block in pairs)
    )
    return y.unflatten(0, x.shape[:-1])


def reference_experts(recipe, floats, x, chosen, weights):
    """One token and one expert at a time."""
    y = torch.zeros(x.shape)
    for token, place in (chosen < floats.num_experts).nonzero().tolist():
        row, expert = x[token, None], chosen[token, place]
        gate, up = (
            reference_linear(recipe, each, row).to(BF16)
            for each in floats.gate_up_proj[expert].chunk(2)
        )
        down = reference_linear(recipe, floats.down_proj[expert], floats.act_fn(gate) * up).to(BF16)
        y[token] += down[0] * weights[token, place]
    return y
