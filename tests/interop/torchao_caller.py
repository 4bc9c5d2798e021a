"""Torchao runs its INT4 and NVFP4 tensors on our kernels, on a CPU."""

import importlib.util
import sys

import torch

import genai_ops
from genai_ops import reference
from support import BF16, E4M3, assert_same

sys.path.append(sys.prefix + "/apart")
genai_ops.compat.install()
assert importlib.util.find_spec("mslk.attention") is None

from torchao import quantization  # noqa: E402
from torchao.prototype.mx_formats import kernels  # noqa: E402

torch.manual_seed(0)
torch.set_grad_enabled(False)


def lossless(*shape):
    """Each group has both ends of INT4's range, so with a zero it is quantized exactly."""
    w = torch.randint(-8, 8, shape).to(BF16)
    w[..., ::32], w[..., 1::32] = -8, 7
    return w


def run_on(op, function, *arguments):
    with torch.profiler.profile() as profile:
        result = function(*arguments)
    assert f"genai_ops::{op}" in {event.name for event in profile.events()}
    return result


model = torch.nn.Sequential(torch.nn.Linear(32, 8))
expected = model(x := torch.randn(2, 32))
quantization.quantize_(model, quantization.Int8WeightOnlyConfig())
assert torch.allclose(model(x), expected, atol=0.05)

x, w = torch.randint(-4, 5, (2, 3, 256)).to(BF16), lossless(48, 256)
model = torch.nn.Sequential(torch.nn.Linear(256, 48, dtype=BF16))
model[0].weight.copy_(w)
quantization.quantize_(model, quantization.Int4WeightOnlyConfig(group_size=32))
assert type(model[0].weight) is quantization.Int4Tensor
expected = reference.bf16bf16bf16(x, w) + model[0].bias
assert_same(run_on("bf16i4bf16_rowwise", model, x), expected)

stack = lossless(2, 48, 256)
weight = quantization.Int4Tensor.from_hp(stack, [1, 1, 32])
y = run_on("bf16i4bf16_rowwise_batched", torch.bmm, x, weight)
assert_same(y, reference.bf16bf16bf16(x, stack))

x[..., 0] = 448  # So that each row's FP8 scale is 1.
weight = quantization.Int4Tensor.from_hp(w, [1, 32], E4M3)
y = run_on("f8i4bf16_rowwise", torch.nn.functional.linear, x, weight)
assert_same(y, reference.bf16bf16bf16(x, w))

x, sizes = torch.randn(5, 64).to(BF16), torch.tensor([2, 3])
for given, g in ((None, None), (torch.tensor(0.25), torch.tensor(4.0))):
    q, scale = reference.triton_quantize_nvfp4(x, g)
    assert_same(kernels.mslk_quantize_nvfp4(x, given), (scale, q.view(torch.uint8)))
g = kernels.mslk_calculate_group_max(x, sizes)
assert_same(g, reference.calculate_group_max(x, sizes)[0])
expected = reference.nvfp4_quantize_stacked(sizes, x, g)
assert_same(kernels.mslk_quantize_nvfp4_stacked(sizes, x, g), expected)
print("done")
