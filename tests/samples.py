"""Good arguments for every op, by name and in order, with every tensor that the op reads.

An op whose arguments have the usual names and shapes needs no entry here.
"""

import inspect

import torch

import genai_ops
import low_bit
from genai_ops.nn import ExpertWeights, Fp8Linear, QuantizedLinear
from genai_ops.nn.block_steps import Step
from genai_ops.ops.registry import SCHEMAS
from genai_ops.weights.packing import pack
from support import BF16, integers, powers_of_two

OPS = [op for op in SCHEMAS if not op.startswith("_")]
ONLY_ON_A_CPU = ("_attention_inputs", "_block_output")
PUBLIC_OPS = [op for op in OPS if not op.startswith("_")]


def _fp8(x_shape, w_shape, x_scale_shape=None, w_scale_shape=None):
    return {
        "XQ": integers(*x_shape),
        "WQ": integers(*w_shape),
        "x_scale": powers_of_two(*x_scale_shape or x_shape[:-1]),
        "w_scale": powers_of_two(*w_scale_shape or w_shape[:-1]),
    }


def _bf16(x_shape, w_shape):
    return {"X": integers(*x_shape, dtype=BF16), "W": integers(*w_shape, dtype=BF16)}


def _lists(*groups):
    return {name: [group[name] for group in groups] for name in groups[0]}


def _usual(op):
    """Its required arguments, and a bias if it takes one."""
    x = torch.randn(3, 8).to(BF16)
    known = _fp8((3, 8), (5, 8)) | _bf16((3, 8), (5, 8)) | {"bias": torch.randn(5)}
    known |= {"x": x, "input": x, "x0": x, "x1": x + 1, "output": torch.ones(3, 5, dtype=BF16)}
    parameters = inspect.signature(getattr(genai_ops, op)).parameters
    names = [name for name, p in parameters.items() if p.default is p.empty or name == "bias"]
    return {name: known[name] for name in names}


def _gemms():
    operands = {"XQ": integers(3, 8), "WQ": integers(5, 8)}
    int8 = {name: codes.float().to(torch.int8) for name, codes in operands.items()}
    shuffled = _fp8((3, 64), (16, 64)) | {"bias": torch.randn(16)}
    return {
        "f8f8bf16_rowwise_preshuffle": shuffled,
        "f8f8f16_rowwise_preshuffle": shuffled,
        "f8f8bf16_blockwise": _fp8((3, 200), (5, 200), (1, 2), (1, 2)),
        "f8f8bf16_groupwise": _fp8((3, 200), (5, 200), (2, 3), (2, 1)),
        "f8f8bf16_tensorwise": operands | {"scale": 0.3},
        "f8f8bf16": operands | {"scale": torch.tensor(0.3)},
        "i8i8bf16": int8 | {"scale": 0.3},
        "i8i8bf16_dynamic": int8 | {"scale": torch.tensor([0.3])},
    }


def _grouped_gemms():
    batched, stacked, sizes = ((2, 3, 8), (2, 5, 8)), ((3, 8), (2, 5, 8)), torch.tensor([1, 2])
    fp8_lists = _lists(_fp8((3, 8), (5, 8)), _fp8((2, 6), (5, 6)))
    bf16_lists = _lists(_bf16((3, 8), (5, 8)), _bf16((2, 6), (5, 6)))
    output = torch.ones(3, 5, dtype=BF16)
    batch = {"bias": torch.randn(2, 5), "use_fast_accum": True, "output": output.repeat(2, 1, 1)}
    offsets = torch.tensor([1, 3], dtype=torch.int32)
    groupwise = _fp8((3, 200), (2, 5, 200), (3, 2), (2, 2, 1))
    return {
        "f8f8bf16_rowwise_batched": _fp8(*batched) | batch,
        "f8f8bf16_rowwise_grouped": fp8_lists,
        "f8f8bf16_rowwise_grouped_cat": fp8_lists,
        "f8f8bf16_rowwise_grouped_stacked": _fp8(*stacked) | {"M_sizes": sizes},
        "f8f8bf16_rowwise_grouped_dynamic": _fp8(*batched) | {"zero_start_index_M": sizes},
        "f8f8bf16_rowwise_grouped_mm": _fp8(*stacked) | {"offsets": offsets, "output": output},
        "f8f8bf16_groupwise_grouped": groupwise | {"M_sizes": sizes},
        "f8f8bf16_groupwise_grouped_preshuffle": _fp8((3, 64), (2, 16, 64), (3, 1), (2, 1, 1))
        | {"M_sizes": sizes},
        "bf16bf16bf16_grouped": bf16_lists,
        "bf16bf16bf16_grouped_cat": bf16_lists,
        "bf16bf16bf16_grouped_stacked": _bf16(*stacked) | {"M_sizes": sizes, "out": output},
        "bf16bf16bf16_grouped_dynamic": _bf16(*batched) | {"zero_start_index_M": sizes},
        "bf16bf16bf16_grouped_grad": _bf16(*stacked) | {"M_sizes": sizes, "out": output},
        "bf16bf16bf16_grouped_wgrad": _bf16((3, 5), (3, 8))
        | {"M_sizes": sizes, "output": torch.ones(2, 5, 8, dtype=BF16)},
        "_grouped_gemm_in_fp32": _bf16(*stacked) | {"M_sizes": sizes, "bias": batch["bias"]},
        "_grouped_gemm_fp8_rowwise": _fp8(*stacked) | {"M_sizes": sizes, "use_fast_accum": False},
    }


def _routing():
    x, rows, scores = torch.randn(3, 8).to(BF16), torch.randn(4, 8).to(BF16), torch.rand(3, 4)
    indices, valid = torch.tensor([2, 0, 2, 1]), {"valid_token_count": torch.tensor([3])}
    tokens = {"token_indices": indices}
    pairs = {"x": x, **tokens, "expert_indices": torch.tensor([0, 1, 1, 3]), "scores": scores}
    experts = {"expert_index_start": 1, "expert_index_end": None}
    padded = {"in_tokens": torch.stack([rows, -rows]), "token_counts": torch.tensor([1, 2])}
    by_rank = {"tokens": rows, "token_counts": torch.tensor([[1, 1], [2, 0]])}
    return {
        "index_shuffling": {"routing_scores": scores} | experts | valid | {"top_k": 2},
        "gather_scale_dense_tokens": pairs | valid,
        "gather_scale_quant_dense_tokens": pairs | {"scale_ub": torch.ones(1)} | valid,
        "scatter_add_dense_tokens": {"out_tokens": x, "in_tokens": rows} | tokens | valid,
        "scatter_add_padded_tokens": padded | tokens | {"out_tokens": x},
        "combine_shuffling": by_rank,
        "split_shuffling": by_rank,
        "gather_along_first_dim": {"Data": x, "Index": indices},
        "scatter_add_along_first_dim": {"Dst": x, "Src": rows, "Index": indices},
    }


def _int4_gemms():
    found = {"preshuffle_i4": {"WQ": low_bit.random_bytes(16, 16), "w_scale": integers(2, 16)}}
    for op in (op for op in OPS if "i4bf16" in op):
        stack = (2,) if op.endswith(("batched", "grouped")) else ()
        values = [*low_bit.int4_operands(op, 3, 16, 64, 32, stack), torch.tensor([1, 2])]
        names = inspect.signature(getattr(genai_ops, op)).parameters
        found[op] = dict(zip(names, values, strict=False))
    return found


def _microscaled_gemms():
    found = dict(low_bit.dense_call(kind, 3, 5, 64) for kind in ("nvfp4", "mx8mx4"))
    for kind in ("nvfp4", "mx8mx4", "mxfp8"):
        found[low_bit.GROUPED_MM[kind]] = low_bit.grouped_by_rows(kind, [1, 2], 5, 64)
    for arguments in found.values():
        arguments["output"] = torch.ones(3, 5, dtype=BF16)
    starts = {"starting_row_after_padding": torch.tensor([0, 128, 256])}
    stacked = low_bit.as_stacked(found["f4f4bf16_grouped_mm"]) | starts
    return found | {"f4f4bf16_grouped_stacked": stacked}


def _mixed_layer_ops():
    layer = QuantizedLinear.from_float(torch.nn.Linear(64, 5), "int4")
    linear = {"input": torch.randn(2, 3, 64), "weight": layer.packed_weight}
    linear |= {"weight_scale": layer.packed_scale}
    linear |= {"zero_point": torch.ones_like(layer.packed_scale, dtype=torch.int8)}
    linear |= {
        "factor": torch.rand(1),
        "bias": torch.randn(5),
        "out_features": 5,
        "in_features": 64,
    }
    linear |= {"recipe": "int4", "layout": layer._layout, "in_int8": False}
    microscale = {"x": torch.randn(3, 32), "to_fp4": True, "block": 16, "rounding": 3}
    microscale |= {"blocked": True, "global_scale": torch.rand(2), "m_sizes": torch.tensor([1, 2])}
    microscale |= {"seed": torch.tensor(1), "caller": "_microscale", "name": "x"}
    int4 = {"x": torch.randn(3, 32), "block": 16, "importance": torch.rand(32)}
    copy = {"x": low_bit.random_bytes(3, 4), "dtype": torch.int8}
    return {
        "_copy_bytes": copy,
        "_mixed_linear": linear,
        "_microscale": microscale,
        "_quantize_int4": int4,
    }


def _quantizers():
    x, cap, count = torch.randn(3, 8).to(BF16), {"scale_ub": torch.ones(1)}, torch.tensor([2])
    whole, gated = {"input": x, "bs": count} | cap, {"x0": x, "x1": x + 1}
    blocks = {"block_m": 2, "block_k": 3}
    return {
        "quantize_fp8_row": {"a": x} | cap | {"zero_start_index_M": count},
        "quantize_fp8_per_row": {"input": x, "bs": None} | cap,
        "quantize_fp8_per_col": {"input": x, "bs": None} | cap,
        "quantize_fp8_per_tensor": whole,
        "quantize_fp8_tensor": whole,
        "get_fp8_per_tensor_scale": whole,
        "quantize_fp8_per_tensor_fixed_scale": {"input": x, "scale": torch.tensor(0.01)},
        "quantize_fp8_block": {"x": x} | blocks | cap,
        "quantize_fp8_group": {"x": x, "group_size": 4} | cap | {"m_sizes": torch.tensor([1, 2])},
        "dequantize_fp8_row": {"xq": integers(3, 8), "x_scale": torch.rand(3)},
        "dequantize_fp8_block": {"xq": integers(3, 8), "x_scale": torch.rand(2, 3)} | blocks,
        "silu_mul": gated | {"valid_token_count": count},
        "silu_mul_quant": gated | cap | {"valid_token_count": count},
    }


def _layer_ops():
    layer = Fp8Linear.from_float(torch.nn.Linear(70, 5), "groupwise")
    if layer._layout == "32x2":  # The ops that name no layout are older than this one.
        layer.packed_weight, layer._layout = pack(layer.weight, "4x64"), "4x64"
    weight, layout = {"weight": layer.packed_weight}, {"layout": layer._layout}
    sizes = {"bias": torch.randn(5), "out_features": 5, "in_features": 70}
    linear = {"input": torch.randn(2, 3, 70), **weight, "weight_scale": layer.weight_scale}
    linear |= sizes | {"recipe": layer.recipe}
    gemm = {"XQ": integers(6, 70), **weight, "x_scale": torch.rand(6, 2)}
    gemm |= {"weight_scale": torch.rand(3, 2), **sizes, "block_n": 2, "block_k": 64}
    gemm |= {"out_dtype": torch.float32}
    halved = {"halved": layer._layout == "rows-fnuz"}
    rule = {"multiplies": False, "amax_floor": 2**-9, "scale_ub": torch.ones(1)}
    blocks = {"x": torch.randn(3, 8), "dtype": None, "block_rows": 1, "block_depth": 0}
    return {
        "_quantized_linear": linear | layout,
        "_quantized_gemm": gemm | layout,
        "_packed_linear": linear | halved,
        "_packed_gemm": gemm | halved,
        "_pack_weight": {"weight": layer.weight} | layout,
        "_unpack_weight": weight | layout | {"n": 5, "k": 70},
        "_quantize": blocks | rule,
        "_quantize_with_scale": {"x": blocks["x"], "dtype": None}
        | {"scale": torch.tensor(0.01), "doubles": True},
        "_with_linear_gradient": {"result": torch.randn(3, 5), "input": torch.randn(3, 70)}
        | {name: gemm[name] for name in ("weight", "weight_scale", "bias")}
        | {"out_features": 5, "in_features": 70, "block_n": 2, "block_k": 64}
        | layout,
    }


def _expert_ops():
    up, down = (
        ExpertWeights.from_float(torch.randn(3, *shape))._operands() for shape in ((12, 8), (8, 6))
    )
    x, chosen = {"x": torch.randn(4, 8)}, {"topk_ids": torch.tensor([[2], [0], [3], [2]])}
    form = {"in_features": 8, "recipe": up.recipe, "layout": up.layout}
    linear = x | chosen | {"parts": up.parts, "out_features": 12} | form
    fused = x | {"topk_ids": torch.randint(3, (4, 2)), "topk_weights": torch.rand(4, 2)}
    fused |= {"expert_mask": None, "gate": [], "up": up.parts, "down": down.parts}
    fused |= {"in_features": 8, "up_rows": 12, "inner": 6, "out_features": 8}
    for name, each in (("up", up), ("down", down)):
        fused |= {
            f"{name}_recipe": each.recipe,
            f"{name}_layout": each.layout,
            f"{name}_in_int8": False,
        }
    fused |= {"activation": "silu", "alpha": 1.0, "limit": None, "weights_first": False}
    return {
        "_expert_linear": linear | {"in_int8": False, "caller": "experts"},
        "_expert_input_gradient": {"gradient": torch.randn(4, 12)}
        | chosen
        | {"parts": up.parts}
        | form,
        "_fused_moe": fused | {"has_idle_index": False, "caller": "experts"},
    }


def decoder_weights(layers):
    step = Step(BF16)
    for layer in layers:
        step.add(torch.nn.ModuleDict({"layer": layer}), "layer")
    assert not step.obstacle
    return {"parts": step.parts, "sizes": step.sizes, "forms": step.forms}


def _decoder_ops():
    def weights(count):
        floats = (torch.nn.Linear(8, 8) for _ in range(count))
        return decoder_weights(QuantizedLinear.from_float(each, "int8") for each in floats)

    common = {"hidden_states": torch.randn(2, 3, 8), "norm": torch.rand(8), "epsilon": 0.1}
    heads = {"head_size": 4, "q_norm": torch.rand(4), "k_norm": None, "head_epsilon": 0.1}
    heads |= {"cos": torch.rand(1, 3, 4), "sin": torch.rand(1, 3, 4)}
    output = {"attended": torch.randn(2, 3, 2, 4), "activation": "silu"}
    return {
        "_attention_inputs": common | weights(3) | heads,
        "_block_output": common | weights(4) | output,
    }


def _bucketizers():
    lengths = torch.tensor([3, 2])
    common = {
        "lengths": lengths,
        "indices": torch.tensor([7, 1, 6, 12, 2]),
        "bucketize_pos": True,
        "sequence": True,
        "block_sizes": torch.tensor([5]),
        "my_size": 2,
        "weights": torch.rand(5),
    }
    return {
        "block_bucketize_sparse_features": common,
        "block_bucketize_sparse_features_inference": common | {"return_bucket_mapping": True},
        "populate_bucketized_permute": {
            "lengths": lengths,
            "bucketized_lengths": torch.tensor([1, 2, 2, 0]),
            "bucket_mapping": torch.tensor([1, 0, 1, 0, 0]),
        },
    }


def _lookup():
    return {
        "weights": integers(4, 3, dtype=torch.float32).view(torch.uint8).flatten(),
        "index_remapping": torch.tensor([3, -1, 0]),
        "indices": torch.tensor([0, 1, 2, 2]),
        "offsets": torch.tensor([0, 3, 4]),
        "per_sample_weights": torch.rand(4),
        "bounds_check_warning": torch.tensor([0]),
        "layout": [0, 4, 12, 3, 0, 0, 3],
        "names": ["table"],
        "pooling_mode": 0,
        "bounds_check_mode": 1,
        "output_dtype": BF16,
        "fp8_exponent_bits": 4,
        "fp8_exponent_bias": 7,
    }


def sample(op):
    if op in ONLY_ON_A_CPU:
        return _decoder_ops()[op]
    if op.startswith(("_expert", "_fused_moe")):
        return _expert_ops()[op]
    if op in ("_mixed_linear", "_microscale", "_quantize_int4", "_copy_bytes"):
        return _mixed_layer_ops()[op]
    if "i4" in op:
        return _int4_gemms()[op]
    if op.startswith(("f4f4", "mx8")):
        return _microscaled_gemms()[op]
    if op.startswith("_grouped_gemm"):
        return _grouped_gemms()[op]
    if op.startswith(("gather_", "scatter_")) or op.endswith("_shuffling"):
        return _routing()[op]
    if op.startswith("_"):
        return _lookup() if op == "_tbe_lookup" else _layer_ops()[op]
    return (_gemms() | _grouped_gemms() | _quantizers() | _bucketizers()).get(op) or _usual(op)


def tensors_in(value):
    """In an argument or a result."""
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in tensors_in(item)]
    return [value] if torch.is_tensor(value) else []
