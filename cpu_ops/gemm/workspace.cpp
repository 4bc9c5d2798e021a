#include "cpu_ops/gemm/workspace.h"

#include <algorithm>

namespace genai_ops::cpu {
namespace {

void make_room(int64_t& bytes, int64_t words) {
  bytes = std::max(bytes, round_up(words * int64_t{sizeof(Word)}, kCacheLine));
}

template <class T>
T* take(uint8_t*& cursor, int64_t bytes) {
  cursor += bytes;
  return reinterpret_cast<T*>(cursor - bytes);
}

}  // namespace

Workspace::Sizes Workspace::measure(const GemmProblem& problem, const Plan& plan,
                                    const Blocking& blocking) {
  Sizes sizes{};
  for (const Pass& pass : plan.passes) {
    make_room(sizes.x, pass.words);
    make_room(sizes.x_scales, pass.scales);
    for (const Block& block : pass.blocks) {
      const int64_t columns = padded_columns(block, blocking);
      make_room(sizes.columns, columns);
      make_room(sizes.sums, block.padded_rows() * columns);
      if (problem.prologue.quantize) {
        make_room(sizes.codes, block.unit_rows * ceil_div(block.group->k, sizeof(Word)));
      }
      if (problem.w_layout == kPreshuffled) {
        const int64_t strip_bytes =
            blocking.strip_rows * blocking.strip_words * blocking.elements_per_word;
        make_room(
            sizes.unshuffled,
            (block.is_along_m() ? strip_bytes : kShuffleSide * block.group->k) / sizeof(Word));
      }
      if (block.is_along_n()) make_room(sizes.strip, kPanelColumns * blocking.strip_stride());
      if (block.is_along_m()) {
        const int64_t rows = std::max(blocking.strip_rows, blocking.lanes);
        make_room(sizes.strip, rows * blocking.strip_stride());
        make_room(sizes.squares, blocking.lanes * columns);
      }
    }
  }
  return sizes;
}

Workspace::Workspace(const GemmProblem& problem, const Plan& plan, const Blocking& blocking)
    : sizes_(measure(problem, plan, blocking)),
      scratch_(sizes_.shared() + plan.threads * sizes_.per_thread()) {}

Buffers Workspace::for_thread(int index) const {
  uint8_t* shared = scratch_.data();
  uint8_t* own = shared + sizes_.shared() + index * sizes_.per_thread();
  return {.x = take<Word>(shared, sizes_.x),
          .x_scales = take<float>(shared, sizes_.x_scales),
          .x_sums = take<uint32_t>(shared, sizes_.x_scales),
          .codes = take<uint8_t>(own, sizes_.codes),
          .unshuffled = take<uint8_t>(own, sizes_.unshuffled),
          .strip = take<Word>(own, sizes_.strip),
          .sums = take<float>(own, sizes_.sums),
          .squares = take<float>(own, sizes_.squares),
          .w_scales = take<float>(own, sizes_.columns),
          .w_scale_rows = take<const uint8_t*>(own, 2 * sizes_.columns),
          .bias = take<float>(own, sizes_.columns)};
}

}  // namespace genai_ops::cpu
