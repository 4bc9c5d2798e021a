"""What the simulator has no model for is an error, and never run as something else."""

import pytest

from gpu_sim.intrinsics import NoModelError, size_of
from gpu_sim.retarget import retarget

MFMA = "<4 x float> @llvm.amdgcn.mfma.f32.16x16x32.fp8.fp8"
MFMA_DECLARED = f"declare {MFMA}(i64, i64, <4 x float>, i32, i32, i32)"


@pytest.mark.parametrize(
    ("body", "declaration", "message"),
    [
        ("", "declare i32 @llvm.amdgcn.ds.swizzle(i32, i32 immarg) #1", "ds.swizzle has no model"),
        ("", MFMA_DECLARED.replace("fp8.fp8", "fp8.bf8"), "fp8.bf8 has no model"),
        (
            "",
            "declare <16 x float> @llvm.amdgcn.mfma.f32.16x16x4bf16.1k"
            "(<4 x i16>, <4 x i16>, <16 x float>, i32, i32, i32)",
            "16x16x4bf16.1k has no model",
        ),
        (
            f"%d = call {MFMA}(i64 1, i64 2, <4 x float> zeroinitializer, i32 0, i32 0, i32 1)",
            MFMA_DECLARED,
            "only where its modes are 0",
        ),
        ('call void asm sideeffect "s_nop 0\\0A\\09s_sleep 1", ""()', "", "s_sleep has no model"),
        ('%v = call i32 asm "v_mov_b32 $0, 1", "=v"()', "", "inline assembly with operands"),
        ("%p = inttoptr i32 4 to ptr addrspace(3)", "", "a 32-bit pointer"),
    ],
)
def test_no_model(body, declaration, message):
    module = f"define amdgpu_kernel void @k() #0 {{\n{body}\nret void\n}}\n{declaration}\n"
    with pytest.raises(NoModelError, match=message):
        retarget(module, "unit")


def test_a_value_of_one_bit_takes_a_byte():
    assert [size_of(each) for each in ("i1", "i32", "<4 x bfloat>")] == [1, 4, 8]
