"""What each rank runs under torchrun: layers, or with an argument that model."""

import copy
import sys

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.parallel import parallelize_module

import genai_ops
from genai_ops.bench import language_model
from genai_ops.nn import ALL_RECIPES, Fp8Linear
from genai_ops.nn.linear import linear_type
from genai_ops.nn.parallel import ColwiseParallel, RowwiseParallel
from genai_ops.weights.recipes import FORMATS
from models import distance

mesh = init_device_mesh("cpu", (2,))
torch.manual_seed(0)
torch.set_grad_enabled(False)
ROUNDING = 2**-20


@torch.enable_grad()
def gradient(layer, x):
    """Of the sum of all the outputs, whichever ranks hold them."""
    (y := layer(x := x.clone().requires_grad_())).backward(torch.ones_like(y))
    return x.grad


def layers():
    for recipe, extra in [
        *((each, None) for each in ALL_RECIPES),
        ("rowwise", "input_scale"),
        ("rowwise", "input_scale_ub"),
    ]:
        size = 512 if FORMATS[recipe].is_blocked else 301
        whole = linear_type(recipe).from_float(torch.nn.Linear(size, size), recipe)
        whole.load_state_dict(whole.state_dict() | ({extra: torch.tensor(0.5)} if extra else {}))
        x = torch.randn(2, 4, size) * torch.linspace(0.1, 3, size)
        part = x.chunk(2, -1)[mesh.get_rank()]
        for style, given, share in (
            (ColwiseParallel(), x, lambda y: y.chunk(2, -1)[mesh.get_rank()]),
            (
                ColwiseParallel(input_layouts=Shard(1), output_layouts=Replicate()),
                x.chunk(2, 1)[mesh.get_rank()],
                lambda y: y,
            ),
            (RowwiseParallel(), part, lambda y: y),
            (
                RowwiseParallel(input_layouts=Replicate(), output_layouts=Shard(1)),
                x,
                lambda y: y.chunk(2, 1)[mesh.get_rank()],
            ),
        ):
            layer = parallelize_module(copy.deepcopy(whole), mesh, style)
            assert isinstance(layer, type(whole))
            assert layer.weight.numel() <= size * (size + 1) // 2
            assert distance(layer(given), share(whole(x))) < ROUNDING, (recipe, extra, style)
            if given is x:
                assert distance(gradient(layer, x), gradient(whole, x)) < ROUNDING
            state = layer.state_dict()
            assert torch.equal(
                state["weight_scale"].float().full_tensor(), whole.weight_scale.float()
            )
            assert state["weight"].shape == whole.weight.shape
            for held in layer.buffers():
                held.zero_()
            layer.load_state_dict(state)
            assert distance(layer(given), share(whole(x))) < ROUNDING
    with pytest.raises(ValueError, match=r"in_features is 384, .* only between its blocks of 128"):
        parallelize_module(Fp8Linear(384, 8, recipe="groupwise"), mesh, RowwiseParallel())
    assert parallelize_module(torch.nn.Linear(4, 6), mesh, ColwiseParallel())(
        torch.ones(4)
    ).shape == (3,)


def sharded_copy(whole):
    # Its three heads of keys do not divide by two, so attention sees them all.
    plan = {f"self_attn.{name}_proj": ColwiseParallel(output_layouts=Replicate()) for name in "qkv"}
    plan |= {"self_attn.o_proj": RowwiseParallel(input_layouts=Replicate())}
    plan |= {
        "mlp.gate_proj": ColwiseParallel(),
        "mlp.up_proj": ColwiseParallel(),
        "mlp.down_proj": RowwiseParallel(),
    }
    sharded = parallelize_module(
        copy.deepcopy(whole),
        mesh,
        {f"model.layers.*.{name}": style for name, style in plan.items()},
    )
    assert language_model.weight_bytes(sharded.model.layers) < 0.51 * language_model.weight_bytes(
        whole.model.layers
    )
    return sharded


def model(name):
    tokenizer, floats = language_model.load(name)
    ids = language_model.sample_tokens(tokenizer, 128)

    # Quantized inputs magnify a last bit, so each block is compared and then given the same output.
    whole = genai_ops.quantize_model(copy.deepcopy(floats))
    sharded, outputs, shares = sharded_copy(whole), [], []
    unforced = sharded(ids).logits

    def compare(_, __, actual):
        expected = outputs[len(shares)]
        shares.append((actual != expected).float().mean().item())
        assert distance(actual, expected) < 2**-8
        return expected

    for one, many in zip(whole.model.layers, sharded.model.layers, strict=True):
        for block in ("self_attn.o_proj", "mlp"):
            one.get_submodule(block).register_forward_hook(lambda _, __, y: outputs.append(y))
            many.get_submodule(block).register_forward_hook(compare)
    logits = whole(ids).logits
    assert torch.equal(sharded(ids).logits, logits)
    error, of_fp8 = distance(unforced, logits), distance(logits, floats.float()(ids).logits)
    print(f"at most {max(shares):.1e} of a block's outputs differ")
    print(f"the logits differ by {error:.1e}, and from the float model's by {of_fp8:.1e}")
    assert len(shares) == 2 * len(whole.model.layers)
    assert max(shares) < 2**-8
    assert error < 2 * of_fp8


model(sys.argv[1]) if sys.argv[1:] else layers()
torch.distributed.barrier()
torch.distributed.destroy_process_group()
print("done")
