#include "core/memory.h"

#include "gpu_ops/elements.h"
#include "gpu_ops/ops.h"

namespace genai_ops::gpu {
namespace {

constexpr int kThreads = 256;

GENAI_KERNEL(kThreads, 1) void copy_kernel(CopyProblem p, int size) {
  const uint64_t columns = p.columns();
  for (uint64_t i = blockIdx.x * kThreads + threadIdx.x; i < p.rows() * columns;
       i += gridDim.x * kThreads) {
    const uint64_t row = i / columns, column = i - row * columns;
    const uint8_t* const from = p.at(p.from, row, column);
    uint8_t* const to = p.at(p.to, row, column);
    if (p.from.dtype != p.to.dtype) {
      write_bits(to, p.to.dtype, 0, rounded_bits(p.to.dtype, read_float(from, p.from.dtype, 0)));
    } else if (size == 2) {
      write(to, 0, read<uint16_t>(from));
    } else {
      for (int byte = 0; byte < size; ++byte) to[byte] = from[byte];
    }
  }
}

}  // namespace

void copy(const Queue& queue, const CopyProblem& p) {
  launch(queue, "copy", copy_kernel, {ceil_div(p.rows() * p.columns(), kThreads)}, kThreads, p,
         int(size_of(p.to.dtype)));
}

void download(const Queue& queue, const DownloadProblem& p) {
  check(GENAI_RUNTIME(StreamSynchronize)(static_cast<Stream>(queue.stream())));
  if (!p.bytes) return;
  check(GENAI_RUNTIME(Memcpy)(p.to, p.from, p.bytes, GENAI_RUNTIME(MemcpyDeviceToHost)));
}

}  // namespace genai_ops::gpu
