"""Compares the rowwise tiles that we pick on an H100 with the best by NVIDIA's cost model.

Both times are that model's estimates. It needs no GPU.
"""

import ctypes
from collections.abc import Iterator
from statistics import geometric_mean
from typing import Any, NamedTuple

from nvMatmulHeuristics import nvMatmulHeuristics as nvidia

from genai_ops import explain
from genai_ops.bench.case import Shape
from genai_ops.bench.shapes import preset
from tools.tables import cutlass_tiles

MODELS, SHARDS = ("llama3-8b", "llama3-70b"), (1, 8)
TOKENS = (1, 16, 32, 64, 128, 256, 512, 1024, 2048, 4096, 8192, 16384)
_PRECISION = "QQTST"  # e4m3 operands, fp32 sums and a bf16 result.
_LAYOUTS = nvidia.NvMatmulHeuristicsMatmulLayout
_PANEL_ROWS = 2048  # As in cutlass_ops/hopper/scheduler.h.


class Estimate(NamedTuple):
    shape: Shape
    kernel: str
    ratio: float
    """Our pick's time over the best one's."""


class Model:
    def __init__(self) -> None:
        self.library = nvidia.NvMatmulHeuristicsInterfaceEx(
            nvidia.NvMatmulHeuristicsTarget.CUTLASS3,
            flags=nvidia.NvMatmulHeuristicsFlags.PERF_MODEL_BASED_AUTO_TUNING,
            gpu=nvidia.NvMatmulHeuristicsNvidiaGpu.H100_SXM,
        )

    def _problem(self, shape: Shape, swap: bool) -> Any:
        m, n, k = shape
        sizes = (n, m, k, _LAYOUTS.TN_COL_MAJOR) if swap else (m, n, k, _LAYOUTS.TN_ROW_MAJOR)
        return self.library.makeNvMatmulHeuristicsProblem(*sizes)

    def _best(self, shape: Shape) -> float:
        """Of its own 32 candidates with X as A, and as many with W."""
        problems = (self._problem(shape, swap) for swap in (False, True))
        return min(c["runtime"] for p in problems for c in self.library.get(p, 32, _PRECISION))

    def estimate(self, shape: Shape) -> Estimate:
        best, ours = self._best(shape), explain("f8f8bf16_rowwise", shape, "sm_90a")
        row = next(row for row in cutlass_tiles() if row.name == ours.kernel)
        m, n, k = row.tile
        a, b = (n, m) if row.swap else (m, n)
        kernel = self.library.nvmmhKernelConfiguration()
        kernel.cta[:], kernel.warp[:], kernel.instr[:] = (a, b, k), (64, b, 64), (64, 8, 32)
        kernel.cluster[:] = row.cluster[:: -1 if row.swap else 1]
        kernel.splitK, kernel.loadStages = ours.split_k, min((192 << 10) // ((m + n) * k), 8)
        # Our blocks go down M first, within panels. The model's order 0 goes down A's rows.
        has_panels = shape.m > _PANEL_ROWS
        kernel.gridSwizzle = min(_PANEL_ROWS // m, 16) if has_panels else 1
        kernel.ctaOrder = row.swap != has_panels
        seconds = self.library.nvMatmulHeuristicsEstimateRuntime(
            self.library.handle,
            _PRECISION.encode(),
            ctypes.c_int(self.library.target),
            ctypes.byref(self._problem(shape, row.swap)),
            ctypes.byref(kernel),
            self.library.hardware_descriptor,
        )
        if not seconds > 0:
            raise ValueError(f"NVIDIA's model has no estimate for {row.name} on {shape}")
        return Estimate(shape, ours.kernel, seconds / best)


def shapes_of(model: str, shards: int, tokens: tuple[int, ...] = TOKENS) -> Iterator[Shape]:
    """One rank's, under tensor parallelism."""
    for label, (m, n, k), _ in preset(model, tokens):
        cuts_k = label in ("o_proj", "down_proj")
        yield Shape(m, n, k // shards) if cuts_k else Shape(m, n // shards, k)


def main() -> None:
    nvidias = Model()
    print("| model | TP | shapes | geometric mean | worst | at |\n|---|---|---|---|---|---|")
    for model in MODELS:
        for shards in SHARDS:
            found = list(map(nvidias.estimate, shapes_of(model, shards)))
            mean = geometric_mean(each.ratio for each in found)
            worst = max(found, key=lambda each: each.ratio)
            cells = model, shards, len(found), f"{mean:.2f}×", f"{worst.ratio:.2f}×", worst.shape
            print(f"| {' | '.join(map(str, cells))} |")


if __name__ == "__main__":
    main()
