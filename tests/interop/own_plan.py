"""What each rank runs under torchrun: the models in a folder, spread by transformers' own plan."""

import sys
from pathlib import Path

import pytest
import torch
from transformers.distributed import DistributedConfig

from genai_ops import load_model, save_model
from genai_ops.checkpoints.files import Tensors
from genai_ops.nn import Fp8Experts, QuantizedLinear
from models import distance, logits

torch.distributed.init_process_group("gloo")
folder, read, real_read = Path(sys.argv[1]), [], Tensors.read


def counting(tensors, name, part=None):
    tensor = real_read(tensors, name, part)
    read.append(tensor.numel() * name.endswith("_proj.weight"))
    return tensor


def codes(model):
    layers = [each for each in model.modules() if isinstance(each, QuantizedLinear | Fp8Experts)]
    return sum(each.nbytes for layer in layers for each in layer.buffers())


def check(name, recipe=None, tolerance=1e-4, **spread):
    Tensors.read = counting
    read.clear()
    whole, of_the_whole = load_model(folder / name, recipe=recipe), sum(read)
    read.clear()
    model = load_model(folder / name, recipe=recipe, **spread)
    Tensors.read = real_read
    assert 2 * sum(read) == of_the_whole, (name, recipe, sum(read), of_the_whole)
    assert codes(model) < 0.6 * codes(whole)
    assert model.num_parameters() == whole.num_parameters()
    error = distance(logits(model), logits(whole))
    assert error < tolerance, (name, recipe, error)
    return model


two = {"distributed_config": DistributedConfig(tp_size=2)}
for recipe in ("rowwise", "tensorwise", "int8", "weight-only"):
    check("Llama", recipe, 1e-2, **two)
for recipe in ("int4", "nvfp4", "mxfp8"):
    check("Llama", recipe, 1e-2, **two)
check("Llama-int4", tolerance=1e-2, **two)
check("Llama-groupwise", tolerance=1e-2, **two)
check("Phi3", "rowwise", 1e-2, **two)
for name, recipe in (("Qwen3Moe", "rowwise"), ("Qwen3Moe-rowwise", None)):
    check(name, recipe, 1e-2, distributed_config=DistributedConfig(tp_size=2, ep_size=2))
    # Here each rank has a part of every expert, and quantizes its own part of their inner features.
    styles = {"": "moe_tp_experts", ".gate_up_proj": "packed_colwise", ".down_proj": "rowwise"}
    plan = {f"model.layers.*.mlp.experts{part}": style for part, style in styles.items()}
    check(name, recipe, 0.05, distributed_config=DistributedConfig(tp_size=2, tp_plan=plan))
model = check("Llama-rowwise", tolerance=1e-2, tp_plan="auto")
assert model.generate(torch.tensor([[5, 6]]), min_new_tokens=3, max_new_tokens=3).shape == (1, 5)
with pytest.raises(NotImplementedError, match="tensor-parallel model has no gradient"):
    model.model(inputs_embeds=torch.ones(1, 2, 256, requires_grad=True))[0].sum().backward()
with pytest.raises(ValueError, match="is sharded"):
    save_model(model, folder / "out")
torch.distributed.barrier()
torch.distributed.destroy_process_group()
print("done")
