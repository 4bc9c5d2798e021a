"""Other trees of CK: a real one, and copies with a change planted in them."""

import os
import re
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

from tools import sources

DENSE = "tensor_operation/gpu/grid/gridwise_gemm_xdl_cshuffle_v3_multi_d.hpp"
LOOP_COUNT = r"(const index_t num_k_block_main_loop = [^;]*);"


def of_flash_attn(folder):
    """The CK of mid-2025 in flash-attn's source package, which is downloaded and not installed."""
    download = ("download", "--quiet", "--no-deps", "--no-build-isolation", "--dest", folder)
    environment = os.environ | {"FLASH_ATTENTION_SKIP_CUDA_BUILD": "TRUE"}
    command = [sys.executable, "-m", "pip", *download, "flash-attn==2.8.3.post2"]
    subprocess.run(command, env=environment, check=True)
    with tarfile.open(next(folder.glob("*.tar.gz"))) as archive:
        headers = [each for each in archive if "/csrc/composable_kernel/include/" in each.name]
        archive.extractall(folder, headers, filter="data")
    return next(folder.glob("*/csrc/composable_kernel"))


def copy_of(tree, folder):
    shutil.copytree(Path(tree, "include"), folder / "include")
    return folder


def copy_of_the_pin(folder):
    return copy_of(sources.find("composable_kernel").path, folder)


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


def lose_the_end_of_k(tree):
    patch(tree, DENSE, LOOP_COUNT, r"\1 - 1;")


def spill(tree):
    """The compiler must keep 600 values alive across the loop, in at most 512 registers."""
    patch(
        tree,
        DENSE,
        r"(blockwise_gemm_pipeline\.template Run<[^;]*;)",
        r"""int kept[600];
        _Pragma("unroll") for(int i = 0; i < 600; ++i) kept[i] = reinterpret_cast<
            const volatile int*>(p_a_grid)[problem.StrideA == -1 ? threadIdx.x + i : 0];
        \1
        if(problem.StrideB == -1) {
            _Pragma("unroll") for(int i = 0; i < 600; ++i)
                *(volatile int*)p_a_grid = kept[i];
        }""",
    )
