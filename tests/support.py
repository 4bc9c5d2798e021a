"""Inputs and comparisons that the tests share."""

import ctypes
import itertools
import mmap
import os
import subprocess
import sys
from pathlib import Path

import torch

import genai_ops
from genai_ops import _core
from genai_ops._libraries import FOLDER
from genai_ops.reference.gemm import scaled_product

ROOT = Path(__file__).parent.parent
VARIANTS = _core.open_backend(str(FOLDER / "libcpu_ops.so"), "generic").variants.split()
INSTRUCTION_SETS = tuple(dict.fromkeys(name.partition("-")[0] for name in VARIANTS))
BF16 = torch.bfloat16
E4M3 = torch.float8_e4m3fn
FP8 = (E4M3, torch.float8_e4m3fnuz, torch.float8_e5m2, torch.float8_e5m2fnuz)
FLOATS = (torch.bfloat16, torch.float16, torch.float32)
LAYOUTS = ("contiguous", "padded rows", "transposed", "every other", "misaligned", "guarded")


def name_of(value):
    """A short test id."""
    if isinstance(value, tuple):
        return "x".join(map(str, value))
    return str(value).removeprefix("torch.")


def edge_shapes():
    """(M, N, K) on both sides of every vector, tile, strip and block size."""
    few_rows = [(m, 13, 200) for m in range(1, 13)]
    tiles = [(m, 50, 130) for m in (15, 16, 17, 31, 32, 33, 49, 64, 65)]
    depths = [(m, 5, k) for m in (2, 20) for k in (1, 63, 64, 65, 256, 257, 512, 513, 1100)]
    widths = [(m, n, 70) for m in (1, 18) for n in (1, 3, 12, 32, 33, 97, 800)]
    return [*few_rows, *tiles, *depths, *widths, (530, 9, 70), (70, 400, 1600), (1, 1, 1)]


def integers(*shape, dtype=E4M3):
    """Small integers, which every dtype holds and whose sums are exact in any order."""
    return torch.randint(-4, 5, shape).float().to(dtype)


def scales(*shape):
    return torch.rand(shape) + 0.5


def powers_of_two(*shape):
    """Scales under which sums of `integers` stay exact, wherever in the sum they are applied."""
    return 2.0 ** torch.randint(-2, 3, shape)


def ceil_div(a, b):
    return -(-a // b)


def rowwise_operands(m, n, k, x_dtype=E4M3, w_dtype=E4M3):
    return integers(m, k, dtype=x_dtype), integers(n, k, dtype=w_dtype), scales(m), scales(n)


def all_codes(dtype):
    return torch.arange(256, dtype=torch.uint8).view(dtype)


def assert_same(actual, expected):
    """The same dtype, shape and values. One-byte floats are compared byte for byte."""
    if isinstance(expected, list | tuple):
        assert type(actual) is type(expected)
        for ours, theirs in zip(actual, expected, strict=True):
            assert_same(ours, theirs)
        return
    if expected is None:
        assert actual is None
        return
    assert actual.dtype == expected.dtype
    if actual.dtype.is_floating_point and actual.itemsize == 1:
        actual, expected = actual.view(torch.uint8), expected.view(torch.uint8)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


def check_op(op, *args, stored=("contiguous",), **options):
    """The op gives the reference's result, with its tensors laid out as `stored` says in turn."""
    layouts = itertools.cycle(stored)

    def placed(value):
        if isinstance(value, list):
            return [placed(item) for item in value]
        return laid_out(value, next(layouts)) if torch.is_tensor(value) else value

    torch.manual_seed(1)
    actual = getattr(genai_ops, op)(*map(placed, args), **options)
    torch.manual_seed(1)
    assert_same(actual, getattr(genai_ops.reference, op)(*args, **options))
    return actual


def hopper_truncation(x, w):
    """The most that Hopper's FP8 tensor cores can lose from each sum of x . wT.

    A step adds 32 products to the accumulator. It truncates all 33 terms to 13 bits below the
    leading bit of the largest, and then truncates their sum to 13 bits below its own. A kernel may
    move the sum to fp32 after any step, so the accumulator holds some run of the latest steps.

    A subnormal code aligns as the smallest normal one, so each step must have a normal code in each
    operand. tests/tools/test_tolerances.py checks this bound against a model of those steps.
    """
    error = total = lowest = highest = held = x.new_zeros(*x.shape[:-1], len(w))
    for xs, ws in zip(x.split(32, -1), w.split(32, -1), strict=True):
        product = xs.abs().amax(-1, keepdim=True) * ws.abs().amax(-1)
        error = error + 33 * 2.0**-13 * torch.maximum(held + error, product)
        total = total + xs @ ws.T
        lowest, highest = torch.minimum(lowest, total), torch.maximum(highest, total)
        held = torch.maximum(total - lowest, highest - total)
        error = error + 2.0**-13 * (held + error)
    return error


def assert_within_rounding(y, x, w, x_scale=None, w_scale=None, bias=None, on_hopper=None):
    """Allows one rounding of the result, and one fp32 rounding for each addition and scale.

    On an NVIDIA GPU, FP8 operands also get `hopper_truncation`. fp64 stands for scaled FP8.
    """
    exact = scaled_product(x, w, x_scale, w_scale, bias)
    absolute = [None if t is None else t.float().abs() for t in (x, w, x_scale, w_scale, bias)]
    summing = (x.shape[-1] + 6) * 2.0**-24 * scaled_product(*absolute)
    if on_hopper is None:
        on_hopper = y.is_cuda and torch.version.cuda and x.dtype in (*FP8, torch.float64)
    if on_hopper:
        summing += hopper_truncation(
            *(
                codes.double() * (1 if scale is None else scale[..., None])
                for codes, scale in ((x, x_scale), (w, w_scale))
            )
        )
    info = torch.finfo(y.dtype)
    rounding = info.eps / 2 * (exact.abs() + summing).clamp(min=info.smallest_normal)
    assert y.shape == exact.shape
    assert ((y.float() - exact).abs() <= summing + rounding).all()


def guarded(tensor, at_end=True):
    """A copy with an unreadable page straight after its last byte, or before its first."""
    if not tensor.is_cpu or tensor.numel() == 0:
        return tensor
    page = mmap.PAGESIZE
    size = -(-tensor.nbytes // page) * page
    memory = mmap.mmap(-1, size + 2 * page)
    address = ctypes.addressof(ctypes.c_char.from_buffer(memory))
    for guard in (address, address + page + size):
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(guard), ctypes.c_size_t(page), 0) == 0
    return _copy_into(memory, page + (size - tensor.nbytes if at_end else 0), tensor)


def _copy_into(memory, offset, tensor):
    """Torch itself may not touch misaligned elements, so this copies bytes."""
    data = tensor.contiguous()
    memory[offset : offset + data.nbytes] = ctypes.string_at(data.data_ptr(), data.nbytes)
    flat = torch.frombuffer(memory, dtype=data.dtype, count=data.numel(), offset=offset)
    return flat.view(data.shape)


def laid_out(tensor, layout):
    """The same values, stored another way. Any gaps hold NaN, or 99."""
    if layout == "contiguous" or tensor.numel() == 0 or tensor.dim() == 0:
        return tensor
    if layout == "guarded":
        return guarded(tensor)
    if layout == "misaligned" and not tensor.is_cpu:
        return tensor.new_empty(tensor.numel() + 1)[1:].view(tensor.shape).copy_(tensor)
    if layout == "misaligned":
        return _copy_into(bytearray(tensor.nbytes + 1), 1, tensor)
    if layout == "transposed":
        return tensor.transpose(0, -1).contiguous().transpose(0, -1)
    k = tensor.shape[-1]
    gap = torch.nan if tensor.is_floating_point() else 99
    wide = torch.full((*tensor.shape[:-1], 2 * k + 3), gap).to(tensor.dtype)
    view = wide[..., 1 : k + 1] if layout == "padded rows" else wide[..., : 2 * k : 2]
    return view.copy_(tensor)


def run_program(*command, cwd=None, **environment):
    """Requires it to succeed, and returns what it printed."""
    done = subprocess.run(
        command, cwd=cwd, env=os.environ | environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def run_script(*arguments, **environment):
    """Runs a new Python that can import the tests' helpers, and returns what it printed."""
    paths = filter(None, [os.environ.get("PYTHONPATH"), str(ROOT / "tests")])
    environment = {"PYTHONPATH": os.pathsep.join(paths)} | environment
    return run_program(sys.executable, *arguments, **environment)


def run_python(code, **environment):
    return run_script("-c", code, **environment)


def on_two_ranks(*arguments):
    torchrun = ("-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1")
    return run_script(
        *torchrun,
        "--rdzv-backend=c10d",
        "--rdzv-endpoint=127.0.0.1:0",
        *arguments,
        GLOO_SOCKET_IFNAME="lo",
    )


def table_rows(output):
    """The cells of every table in a command's output, without the headings."""
    lines = [line.strip() for line in output.splitlines()] + [""]
    return [
        [cell.strip() for cell in line.strip("|").split("|")]
        for line, following in itertools.pairwise(lines)
        if line.startswith("| ") and not following.startswith("|-")
    ]
