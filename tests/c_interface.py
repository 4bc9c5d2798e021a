"""Calls the C interface through ctypes, with the structs and enums of its header."""

import ctypes
import re
from ctypes import byref

import torch

from genai_ops.runtime.backends import LIBRARIES
from genai_ops.runtime.libraries import FOLDER, SimulatedLibrary
from support import ROOT

_HEADER = re.sub(r"(?s)/\*.*?\*/", "", (ROOT / "include/genai_ops/genai_ops.h").read_text())
_SCALARS = {"size_t": ctypes.c_size_t, "double": ctypes.c_double}
_SCALARS |= {"int32_t": ctypes.c_int32, "int64_t": ctypes.c_int64}
library = ctypes.CDLL(str(FOLDER / "libgenai_ops.so"))
for _name in ("last_error", "version", "context_target"):
    getattr(library, f"genai_ops_{_name}").restype = ctypes.c_char_p


def _fields(body):
    for line in filter(str.strip, re.sub(r"\(\*(\w+)\)\(.*\)", r"* \1", body).split(";")):
        kind, names = re.fullmatch(r"\s*(?:const )?(\w+)(.*)", line, re.S).groups()
        for name in names.split(","):
            own = ctypes.c_void_p if "*" in name else _SCALARS[kind]
            yield re.search(r"\w+", name)[0], own * 4 if "[" in name else own


def _members(body):
    names = re.findall(r"GENAI_OPS_(\w+)", body)
    return {name: number for number, name in enumerate(names, int(re.search(r"= (\d)", body)[1]))}


STRUCTS = {
    name: type(name, (ctypes.Structure,), {"_fields_": list(_fields(body))})
    for name, body in re.findall(r"typedef struct genai_ops_(\w+) \{(.*?)\}", _HEADER, re.S)
}
ENUMS = {
    name: number
    for body in re.findall(r"typedef enum \w+ \{(.*?)\}", _HEADER, re.S)
    for name, number in _members(body).items()
}


class Failure(Exception):
    """Its text starts with the status."""


def check(status):
    message = library.genai_ops_last_error().decode()
    assert bool(message) == bool(status)
    if status:
        name = next(name for name, number in ENUMS.items() if number == status)
        raise Failure(f"{name} {message}")


def described(tensor, **changes):
    dtype = ENUMS[str(tensor.dtype).removeprefix("torch.").upper()]
    sizes = {"shape": tuple(tensor.shape), "strides": tensor.stride(), "dims": tensor.dim()}
    result = struct("tensor", **{"data": tensor.data_ptr(), "dtype": dtype} | sizes | changes)
    result.kept.append(tensor)
    return result


def struct(kind, **fields):
    """It takes tensors, text and other structs where C has pointers, and keeps them alive."""
    result = STRUCTS[kind](ctypes.sizeof(STRUCTS[kind]))
    result.kept = []
    for name, value in fields.items():
        assert hasattr(result, name)
        if torch.is_tensor(value):
            value = described(value)
        elif isinstance(value, str):
            value = ctypes.create_string_buffer(value.encode())
        result.kept.append(value)
        if isinstance(value, Weight):
            value = value.pointer.value
        elif isinstance(value, ctypes.Structure | ctypes.Array | ctypes.c_size_t):
            value = ctypes.addressof(value)
        setattr(result, name, value)
    return result


class Weight:
    def __init__(self, storage):
        self.pointer, self.storage = ctypes.c_void_p(), storage

    def __del__(self, destroy=library.genai_ops_destroy_weight):
        destroy(self.pointer)


class Context:
    """For one of the tests' back ends. Its buffers are as small and as misaligned as C allows."""

    def __init__(self, backend):
        own, self.pointer, self.warnings = LIBRARIES[backend], ctypes.c_void_p(), []
        self.is_real_gpu, self.is_cpu = own.device_type == "cuda", backend.startswith("cpu")
        name, device = "cpu" if self.is_cpu else backend, 0
        if isinstance(own, SimulatedLibrary):
            name, device = own.path.stem.removeprefix("lib").replace("_", "-"), own.device
        add = self.warnings.append
        signature = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_char_p)
        self._warn = signature(lambda _, message: add(message.decode()))
        warn = ctypes.cast(self._warn, ctypes.c_void_p).value
        options = struct("context_options", backend=name, device=device, warn=warn)
        check(library.genai_ops_create_context(byref(options), byref(self.pointer)))

    def __del__(self, destroy=library.genai_ops_destroy_context):
        destroy(self.pointer)

    def launch(self, **fields):
        stream = torch.cuda.current_stream().cuda_stream if self.is_real_gpu else None
        return struct("launch", **{"stream": stream, "threads": 2} | fields)

    def call(self, function, launch, *arguments):
        check(getattr(library, f"genai_ops_{function}")(self.pointer, byref(launch), *arguments))

    def workspace_needed(self, function, args, *rest):
        needed = ctypes.c_size_t()
        self.call(function, self.launch(workspace_needed=needed), byref(args), *rest)
        return needed.value

    def run(self, function, args, *rest, **launch):
        workspace = torch.empty(self.workspace_needed(function, args, *rest) + 1, dtype=torch.uint8)
        launch = {
            "workspace": workspace.data_ptr() + 1,
            "workspace_bytes": len(workspace) - 1,
        } | launch
        self.call(function, self.launch(**launch), byref(args), *rest)

    def pack(self, recipe, codes, scales=None, **fields):
        args, size = (
            struct("pack_args", recipe=recipe, codes=codes, scales=scales, **fields),
            ctypes.c_size_t(),
        )
        check(library.genai_ops_packed_bytes(self.pointer, byref(args), byref(size)))
        weight = Weight(torch.full((size.value + 1,), 255, dtype=torch.uint8))
        if "storage_bytes" not in fields:
            args.storage, args.storage_bytes = weight.storage.data_ptr() + 1, size.value
        self.run("pack", args, byref(weight.pointer))
        return weight

    def quantize(self, launch=(), **fields):
        self.run("quantize", struct("quantize_args", **fields), **dict(launch))

    def gemm(self, launch=(), **fields):
        self.run("gemm", struct("gemm_args", **fields), **dict(launch))
        return fields["y"]

    def fused_moe(self, launch=(), **fields):
        self.run("fused_moe", struct("moe_args", **fields), **dict(launch))
        return fields["y"]

    def tbe(self, tables, launch=(), **fields):
        each = [struct("table", **table) for table in tables]
        array = (STRUCTS["table"] * len(each))(*each)
        args = struct("tbe_args", **{"tables": array, "table_count": len(each)} | fields)
        self.run("tbe", args, **dict(launch))
        return fields["y"]

    def counts_were_clamped(self):
        self.call("counts_were_clamped", self.launch(), byref(result := ctypes.c_int32()))
        return bool(result.value)
