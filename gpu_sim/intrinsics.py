"""Which model, in intrinsics.cpp or mfma.cpp, stands for each AMDGPU intrinsic."""

import re
from dataclasses import dataclass

MFMA_TYPES = {"fp8": 0, "f8f6f4": 0, "bf16": 1, "i8": 2, "f32": 3}
# They order and schedule instructions, and the simulator runs each lane's in order.
NO_EFFECT = r"s\.(waitcnt|setprio|nop)|sched(\.group)?\.barrier|iglp\.opt|wave\.barrier"


class NoModelError(Exception):
    """The kernel does something that the simulator would get wrong."""


@dataclass(frozen=True)
class Model:
    """`sim_<function>` takes the address of any result, the addresses of the intrinsic's first
    `operands`, the constants, and, if the wave meets there, the place of the call."""

    function: str
    operands: int = 0
    constants: tuple[int, ...] = ()
    meets: bool = False
    rest_is_zero: bool = False
    """The other operands choose modes that the model lacks. Otherwise they are only hints."""


def size_of(type_: str) -> int:
    found = re.fullmatch(r"(?:<(\d+) x )?(\w+)>?", type_)
    assert found, type_
    named = {"half": 2, "bfloat": 2, "float": 4, "double": 8, "ptr": 8}
    return int(found[1] or 1) * (named.get(found[2]) or (int(found[2][1:]) + 7) // 8)


def model_of(name: str, result: str, parameters: list[str]) -> Model | None:
    """For `llvm.amdgcn.<name>`. None means that the intrinsic changes nothing here."""
    if re.fullmatch(NO_EFFECT, name):
        return None
    if found := re.fullmatch(r"work(item|group)\.id\.([xyz])", name):
        function = "thread_id" if found[1] == "item" else "block_id"
        return Model(function, 0, ("xyz".index(found[2]),))
    if re.fullmatch(r"raw(\.ptr)?\.buffer\.load\.lds", name):
        return Model("load_to_lds", 6, meets=True)
    if name == "mfma.scale.f32.16x16x128.f8f6f4.v4i32.v4i32":
        return Model("scaled_mfma", 9, meets=True)
    if found := re.fullmatch(r"raw(?:\.ptr)?\.buffer\.(load|store)\.\w+", name):
        if found[1] == "store":
            return Model("store", 4, (size_of(parameters[0]),))
        if result != "void":
            return Model("load", 3, (size_of(result),))
    # With scales of zero, the compiler picks the instruction that has none. Format 0 is e4m3.
    square = r"mfma\.(?:scale\.)?[fi]32\.(16|32)x\1x(\d+)\.?"
    if found := re.fullmatch(square + r"(fp8(?=\.fp8)|f8f6f4|bf16|i8|f32)(?:\.\w+)*", name):
        side, depth, type_ = int(found[1]), int(found[2]), found[3]
        run = depth * side // 64 * {"bf16": 2, "f32": 4}.get(type_, 1)
        # Any other size is an instruction that multiplies several blocks at once.
        if size_of(parameters[0]) == run and size_of(result) == side * side // 16:
            return Model("mfma", 3, (side, depth, MFMA_TYPES[type_]), True, rest_is_zero=True)
    if name.startswith("make.buffer.rsrc"):
        return Model("make_buffer", 4)
    if name.startswith("readfirstlane"):
        return Model("read_first_lane", 1, (size_of(result),), meets=True)
    if name.startswith("ballot"):
        return Model("ballot", 1, (size_of(result),), meets=True)
    plain = {
        "s.barrier": Model("barrier"),
        "implicitarg.ptr": Model("hidden_arguments"),
        "dispatch.ptr": Model("dispatch_packet"),
        "mbcnt.lo": Model("count_lower_lanes", 2, (0,)),
        "mbcnt.hi": Model("count_lower_lanes", 2, (32,)),
        "ds.bpermute": Model("permute", 2, meets=True),
        "perm": Model("pick_bytes", 3),
        "cvt.f32.fp8": Model("widen_fp8", 2),
        "cvt.pk.fp8.f32": Model("narrow_to_fp8", 4),
    }
    if name not in plain:
        raise NoModelError(f"llvm.amdgcn.{name} has no model; add one in gpu_sim/intrinsics.py")
    return plain[name]
