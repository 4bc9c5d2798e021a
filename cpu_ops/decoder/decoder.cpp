// A decoder block, on either side of its attention. Tokens run in chunks. Between two GEMMs, one
// pass takes each row from the first one's results to the second one's codes, so it stays in L1.
#include "core/decoder.h"

#include <cstring>

#include "cpu_ops/memory.h"
#include "cpu_ops/moe/projections.h"
#include "cpu_ops/ops.h"
#include "cpu_ops/parallel.h"

namespace genai_ops::cpu {
namespace {

constexpr int64_t kChunkRows = 512;

// Adjacent projections that read the same rows.
struct Stage {
  std::span<const Projection> projections;
  ProjectionInput inputs[3];
};

class Chunks {
 public:
  // `longest` is that of any row that a caller keeps in a spare one.
  Chunks(const Kernels& kernels, const Launch& launch, Dtype dtype, int64_t rows,
         std::span<Stage> stages, int64_t longest)
      : all_(kernels),
        launch_(launch),
        dtype_(dtype),
        rows_(rows),
        height_(ceil_div(rows, ceil_div(rows, kChunkRows))),
        scratch_(lay_out(stages, longest, nullptr), Scratch::kAroundOthers) {
    lay_out(stages, longest, scratch_.data());
  }

  bool next() {
    first_ += place_.span.size;
    place_.span.size = std::min(height_, rows_ - first_);
    return place_.span.size;
  }

  // Calls body(the token, its row of the last products, a spare row), which gives what `next` is to
  // multiply. `width` is about how many values it reads.
  template <class Body>
  void for_rows(int64_t width, const Stage& next, const Body& body) const {
    const int64_t count = place_.span.size;
    run_team(count > 1 ? threads_for(8.0 * count * width, launch_.threads) : 1, [&](Worker worker) {
      uint8_t* const spare = spare_.row(2 * worker.index);
      for (int64_t i = worker.share_begin(count); i < worker.share_end(count); ++i) {
        uint8_t* const values = body(first_ + i, products_.row(i), spare);
        prepare_row(all_.quantize, next.projections, next.inputs, place_, i, values, dtype_,
                    spare + spare_.row_bytes);
      }
    });
    if (next.projections.empty()) return;
    project(all_, next.projections, next.inputs, {&place_, 1}, products_, launch_);
  }

  // Gives where the result is.
  uint8_t* normalized(const RmsNorm& norm, uint8_t* x, uint8_t* room, int64_t count) const {
    if (!norm.weight) return x;
    all_.quantize.rms_norm[dtype_](x, norm.weight, norm.epsilon, room, count);
    return room;
  }

 private:
  int64_t lay_out(std::span<Stage> stages, int64_t longest, uint8_t* base) {
    Arena arena(base);
    int64_t widest = 0;
    for (Stage& stage : stages) {
      arena.take_inputs(stage.projections, height_, stage.inputs);
      int64_t width = 0;
      for (const Projection& each : stage.projections) width += each.weights.n;
      widest = std::max(widest, width);
    }
    // One line more than a row needs puts the rows in different cache sets.
    products_ = arena.take(height_, widest * size_of(dtype_) + kCacheLine);
    spare_ = arena.take_spare_rows(std::max(launch_.threads, 1), longest);
    return arena.bytes();
  }

  const Kernels& all_;
  const Launch& launch_;
  const Dtype dtype_;
  const int64_t rows_, height_;
  Matrix products_, spare_;
  const Scratch scratch_;
  int64_t first_ = 0;
  GroupPlace place_{};
};

}  // namespace

void attention_inputs(const Kernels& kernels, const AttentionInputsProblem& p,
                      const Launch& launch) {
  if (p.batch * p.length == 0) return;
  Stage stage{p.projections, {}};
  Chunks chunks(kernels, launch, p.dtype, p.batch * p.length, {&stage, 1}, p.head_size);
  const int64_t width = p.projections[0].weights.k, head_bytes = p.head_size * size_of(p.dtype);
  while (chunks.next()) {
    chunks.for_rows(width, stage, [&](int64_t token, uint8_t*, uint8_t* spare) {
      return chunks.normalized(p.norm, p.x.row(token), spare, width);
    });
    chunks.for_rows(2 * width, {}, [&](int64_t token, uint8_t* head, uint8_t* spare) {
      const uint8_t *const cos = p.cos.row(token % p.angle_rows), *const sin = p.sin.row(
                                                                      token % p.angle_rows);
      for (int i = 0; i < 3; ++i) {
        const int64_t heads = p.projections[i].weights.n / p.head_size;
        const int64_t first = token / p.length * heads * p.length + token % p.length;
        for (int64_t j = 0; j < heads; ++j, head += head_bytes) {
          uint8_t* const y = p.y[i] + (first + j * p.length) * head_bytes;
          if (i == 2) {
            std::memcpy(y, head, head_bytes);
          } else {
            const uint8_t* const x = chunks.normalized(p.head_norms[i], head, spare, p.head_size);
            kernels.quantize.rotate[p.dtype](x, cos, sin, y, p.head_size);
          }
        }
      }
      return nullptr;
    });
  }
}

void block_output(const Kernels& kernels, const BlockOutputProblem& p, const Launch& launch) {
  if (p.rows == 0 || p.width == 0) return;
  Stage stages[] = {{{&p.output, p.has_output}, {}},
                    {{p.gate_and_up, 2u * p.has_mlp}, {}},
                    {{&p.down, p.has_mlp}, {}}};
  const auto& [output, gate_and_up, down] = stages;
  Chunks chunks(kernels, launch, p.dtype, p.rows, stages, 0);
  const auto add = kernels.quantize.add[p.dtype];
  const int64_t inner = p.down.weights.k, size = size_of(p.dtype);
  while (chunks.next()) {
    if (p.has_output) {
      chunks.for_rows(p.width, output,
                      [&](int64_t token, uint8_t*, uint8_t*) { return p.attended.row(token); });
    }
    chunks.for_rows(p.width, gate_and_up, [&](int64_t token, uint8_t* product, uint8_t* spare) {
      if (p.has_output) {
        add(p.residual.row(token), product, p.y.row(token), p.width);
      } else {
        std::memcpy(p.y.row(token), p.residual.row(token), p.width * size);
      }
      return chunks.normalized(p.norm, p.y.row(token), spare, p.width);
    });
    if (!p.has_mlp) continue;
    chunks.for_rows(2 * inner, down, [&](int64_t, uint8_t* gate, uint8_t* spare) {
      kernels.quantize.gate[p.dtype](p.activation, gate, gate + inner * size, spare, inner);
      return spare;
    });
    chunks.for_rows(p.width, {}, [&](int64_t token, uint8_t* product, uint8_t*) {
      add(p.y.row(token), product, p.y.row(token), p.width);
      return nullptr;
    });
  }
}

}  // namespace genai_ops::cpu
