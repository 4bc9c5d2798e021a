"""Every op takes NumPy and CuPy arrays where they lie, and returns the same kind."""

import sys
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest
import torch
from torch.utils._pytree import tree_map_only

import genai_ops
from genai_ops import _arrays, tbe
from low_bit import quantizer_samples
from samples import PUBLIC_OPS, sample
from support import BF16, assert_same, rowwise_operands

pytestmark = pytest.mark.filterwarnings("error")


def as_array(tensor):
    name = str(tensor.dtype).removeprefix("torch.")
    flat = tensor.contiguous().flatten().view(torch.uint8).numpy().copy()
    return flat.view(getattr(ml_dtypes, name, name)).reshape(tensor.shape)


def as_tensor(array):
    flat = torch.from_numpy(array.flatten().view(np.uint8))
    return flat.view(getattr(torch, array.dtype.name)).view(array.shape)


def assert_same_arrays(actual, expected):
    tree_map_only(torch.Tensor, lambda _: pytest.fail("it returned a tensor"), actual)
    assert_same(tree_map_only(np.ndarray, as_tensor, actual), expected)


@pytest.mark.parametrize("op", PUBLIC_OPS)
def test_every_op(op):
    tensors = sample(op)
    arrays = tree_map_only(torch.Tensor, as_array, tensors)
    results = []
    for arguments in (arrays, tensors):
        torch.manual_seed(0)
        results.append(getattr(genai_ops, op)(**arguments))
    assert_same_arrays(*results)
    for name in {"output", "out"} & arrays.keys():
        assert_same_arrays(arrays[name], tensors[name])
        assert results[0] is None or results[0] is arrays[name]


@pytest.mark.parametrize("name", quantizer_samples())
def test_every_low_bit_quantizer(name):
    """NumPy has no type for a pair of FP4 codes, so those are bytes."""

    def pairs_as_bytes(tensor):
        return tensor.view(torch.uint8) if tensor.dtype == torch.float4_e2m1fn_x2 else tensor

    function, tensors = getattr(genai_ops, name), quantizer_samples()[name]
    expected = tree_map_only(torch.Tensor, pairs_as_bytes, function(**tensors))
    assert_same_arrays(function(**tree_map_only(torch.Tensor, as_array, tensors)), expected)


def test_lookups_and_helpers():
    module = tbe.IntNBitTableBatchedEmbeddingBagsCodegen.from_embedding_bags(
        [torch.nn.EmbeddingBag(9, 8)]
    )
    xq, _, x_scale, _ = rowwise_operands(16, 2, 64)
    for function, arguments in (
        (module, (torch.tensor([1, 8, 3]), torch.tensor([0, 2, 3]))),
        (tbe.FloatToFused8BitRowwiseQuantized, (torch.randn(3, 8),)),
        (genai_ops.to_fnuz, (xq, x_scale)),
        (genai_ops.ck_preshuffle, (xq,)),
    ):
        assert_same_arrays(function(*map(as_array, arguments)), function(*arguments))


def test_nothing_is_copied():
    seen = []
    passing = _arrays.takes_arrays(lambda x: seen.append(x) or x[1:])
    for dtype in (ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fnuz, np.float32):
        for is_writeable in (True, False):
            array = np.zeros((6, 8), dtype)[::2, 1::3].T
            array.flags.writeable = is_writeable
            assert np.shares_memory(passing(array), array)
            assert seen[-1].data_ptr() == array.ctypes.data


def test_scalars_dtypes_and_reversed_rows():
    x = torch.randn(4, 8)
    expected = genai_ops.quantize_fp8_per_row(x.flip(0), None, torch.tensor(0.5), torch.float8_e5m2)
    assert_same_arrays(
        genai_ops.quantize_fp8_per_row(
            x.numpy()[::-1], None, np.float32(0.5), ml_dtypes.float8_e5m2
        ),
        expected,
    )
    xq, wq, *_ = rowwise_operands(3, 5, 8)
    assert_same_arrays(
        genai_ops.f8f8bf16_tensorwise(as_array(xq), as_array(wq), np.float32(0.5)),
        genai_ops.f8f8bf16_tensorwise(xq, wq, 0.5),
    )


def test_bad_arrays_are_named(monkeypatch):
    operands, x = (
        [as_array(each) for each in rowwise_operands(3, 5, 8)],
        np.ones((2, 2), np.float32),
    )
    output = np.broadcast_to(as_array(torch.zeros(3, 5, dtype=BF16)), (3, 5))
    with pytest.raises(ValueError, match="output must be writeable"):
        genai_ops.f8f8bf16_rowwise_out(*operands, output)
    with pytest.raises(TypeError, match="x1 is from torch, but the first argument is from numpy"):
        genai_ops.silu_mul(x, torch.ones(2, 2))
    for dtype in (">f4", "U3", ml_dtypes.int4, np.float64):
        with pytest.raises(TypeError, match="x1 has dtype"):
            genai_ops.silu_mul(x, np.zeros((2, 2), dtype))
    monkeypatch.setitem(sys.modules, "ml_dtypes", None)
    with pytest.raises(ImportError, match=r"pip install 'genai-ops\[numpy\]'"):
        genai_ops.quantize_fp8_row(x)


class HostCupyArray:
    """What we use of cupy.ndarray, on the host."""

    device = type("Device", (nullcontext,), {"id": 1})()

    def __init__(self, array):
        self.array, self.dtype, self.strides, self.itemsize = (
            array,
            array.dtype,
            array.strides,
            array.itemsize,
        )
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__

    def view(self, dtype):
        return HostCupyArray(self.array.view(dtype))


@pytest.mark.parametrize(("pointer", "stream"), [(77, ("external", 77, 1)), (0, ("default", 1))])
def test_cupys_current_stream_is_torchs_during_the_call(monkeypatch, pointer, stream):
    streams = []

    @contextmanager
    def on(stream):
        streams.append(stream)
        yield
        streams.pop()

    cuda = SimpleNamespace(get_current_stream=lambda: SimpleNamespace(ptr=pointer))
    cupy = SimpleNamespace(
        __name__="cupy",
        ndarray=HostCupyArray,
        cuda=cuda,
        from_dlpack=lambda tensor: HostCupyArray(np.from_dlpack(tensor)),
    )
    monkeypatch.setitem(sys.modules, "cupy", cupy)
    monkeypatch.setattr(torch.cuda, "ExternalStream", lambda *given: ("external", *given))
    monkeypatch.setattr(torch.cuda, "default_stream", lambda *given: ("default", *given))
    monkeypatch.setattr(torch.cuda, "stream", on)
    operands = rowwise_operands(3, 5, 8)
    arrays = [HostCupyArray(as_array(each)) for each in operands]
    assert_same_arrays(
        genai_ops.f8f8bf16_rowwise(*arrays).array, genai_ops.f8f8bf16_rowwise(*operands)
    )
    assert _arrays.takes_arrays(lambda x: (streams[0], x.data_ptr()))(arrays[0]) == (
        stream,
        arrays[0].array.ctypes.data,
    )
    assert streams == []
