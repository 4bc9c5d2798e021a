"""Other versions of CK, made by patching a copy of the pinned one.

`python tests/bump/trees.py FOLDER` makes the older one of docs/bump.md.
"""

import re
import shutil
import sys
from pathlib import Path

DEVICE = "tensor_operation/gpu/device"
DENSE = f"{DEVICE}/impl/device_gemm_multiple_d_xdl_cshuffle_v3.hpp"
BLOCKWISE = f"{DEVICE}/impl/device_gemm_multiple_d_xdl_cshuffle_v3_ab_scale.hpp"
DENSE_KERNEL = "tensor_operation/gpu/grid/gridwise_gemm_xdl_cshuffle_v3_multi_d.hpp"


def patch(tree, header, pattern, replacement):
    path = tree / "include/ck" / header
    text, count = re.subn(pattern, replacement, path.read_text(), count=1, flags=re.S)
    assert count, f"{header} has no {pattern}"
    path.write_text(text)


def rename(tree, old, new):
    paths = [path for path in tree.rglob("*.hpp") if old in path.read_text()]
    assert paths
    for path in paths:
        path.write_text(re.sub(rf"\b{old}\b", new, path.read_text()))


def go_back_in_time(tree):
    rename(tree, "GroupedGemmKernelArgument", "GroupedGemmTileLoopKernelArguments")
    patch(tree, DENSE, r"(auto MakeArgument\(.*?)index_t KBatch,(.*?)KBatch,", r"\1\g<2>1,")

    # The kernel underneath keeps its blocks at compile time, so it takes only ours.
    patch(tree, BLOCKWISE, r"(index_t ScaleBlock[MNK],\s*){3}", "")
    rename_blocks = "constexpr index_t ScaleBlockM = 1, ScaleBlockN = 128, ScaleBlockK = 128;\n"
    patch(tree, BLOCKWISE, r"(?=template <typename ALayout)", rename_blocks)
    patch(
        tree,
        BLOCKWISE,
        r"(auto MakeArgument\(.*?p_b_scale,)(.*?\{)",
        r"""\1 index_t bm, index_t bn, index_t bk, index_t am, index_t ak, index_t wn, index_t wk,\2
        const index_t along = (K + 127) / 128;
        if(bm != 1 || bn != 128 || bk != 128 || am != along || ak != 1 || wn != along || wk != 1)
            throw std::runtime_error("wrong scale blocks or strides");""",
    )

    for path in list(tree.rglob("*preshuffle*")):
        path.unlink()
    rename(tree, "__gfx950__", "__gfx950_is_yet_to_come__")


def truncate_to_bf16(tree):
    patch(tree, "ck.hpp", "(CK_USE_RNE_BF16_CONVERSION) 1", r"\1 0")
    # The pin's own branch for that converts the value, where it should take its bits.
    patch(
        tree,
        "utility/type_convert.hpp",
        r"static_cast<uint32_t>\(x\) >> 16",
        "bit_cast<uint32_t>(x) >> 16",
    )


def lose_the_end_of_k(tree):
    patch(tree, DENSE, r"(auto MakeArgument\(.*?return Argument.*?N,\s*)K,", r"\1K - 16,")


def spill(tree):
    """The compiler must keep 600 values alive across the kernel, in at most 512 registers."""
    patch(
        tree,
        DENSE_KERNEL,
        r"(auto splitk_batch_offset = .*?karg\.c_element_op\);)",
        r"""int kept[600];
        _Pragma("unroll") for(int i = 0; i < 600; ++i) kept[i] = __builtin_nontemporal_load(
            reinterpret_cast<const int*>(karg.p_a_grid) + (karg.K < 0 ? threadIdx.x + i : 0));
        \1
        if(karg.K == -1) {
            _Pragma("unroll") for(int i = 0; i < 600; ++i)
                reinterpret_cast<volatile int*>(karg.p_c_grid)[0] = kept[i];
        }""",
    )


def copy_of_the_pin(folder):
    from tools import sources

    shutil.copytree(Path(sources.find("composable_kernel").path, "include"), folder / "include")
    return folder


if __name__ == "__main__":
    sys.path.append(str(Path(__file__).parents[2]))
    go_back_in_time(copy_of_the_pin(Path(sys.argv[1])))
