#include "cpu_ops/quantize/whole.h"

#include <cmath>
#include <vector>

#include "cpu_ops/memory.h"
#include "cpu_ops/parallel.h"

namespace genai_ops::cpu {
namespace {

float larger(float a, float b) { return a > b || std::isnan(a) ? a : b; }

// In elements. A piece that is read twice fits L1, and one that is only scanned suits memory.
constexpr int64_t kShortPiece = 4096, kLongPiece = 256 << 10;

// The first rows of a tensor, in pieces.
class Pieces {
 public:
  Pieces(const QuantizeProblem& p, int64_t rows, int64_t length)
      : p_(p), length_(length), rows_(rows), columns_(p.columns) {
    // The random bits depend on the row, so they keep rows apart.
    if (!p.seed && p.x.row_bytes == p.columns * size_of(p.x_dtype)) columns_ *= rows, rows_ = 1;
    across_ = ceil_div(columns_, length_);
  }

  template <class Body>
  void for_share(Worker worker, const Body& body) const {
    const int64_t count = rows_ * across_, x_size = size_of(p_.x_dtype);
    for (int64_t i = worker.share_begin(count), end = worker.share_end(count); i < end; ++i) {
      const int64_t row = i / across_, column = i % across_ * length_;
      const bool ends_row = column + length_ >= columns_;
      body(Tile{{p_.x.row(row) + column * x_size, 0},
                {p_.by_tensor.encodes ? p_.q.row(row) + column : nullptr, 0},
                1,
                std::min(length_, columns_ - column),
                ends_row ? p_.x.row_bytes - column * x_size : length_ * x_size,
                row,
                column});
    }
  }

 private:
  const QuantizeProblem& p_;
  int64_t length_, rows_, columns_, across_;
};

}  // namespace

void quantize_tensor(const Encoder& encoder, const QuantizeProblem& p, int threads) {
  const bool finds_scale = p.by_tensor.finds_scale;
  const int64_t rows_per_entry = p.by_tensor.rows_per_entry;
  int64_t scanned = finds_scale ? p.rows : 0;
  if (p.by_tensor.batch.data && rows_per_entry) {
    scanned = p.by_tensor.batch.clamped(0, 0, scanned / rows_per_entry) * rows_per_entry;
  }
  std::vector<float> found(threads);
  run_team(threads, [&](Worker worker) {
    float amax = 0;
    Pieces(p, scanned, kLongPiece).for_share(worker, [&](const Tile& piece) {
      encoder.scan(piece, kLongPiece, &amax);
    });
    found[worker.index] = amax;
    worker.wait_for_team();
    for (const float theirs : found) amax = larger(amax, theirs);
    const uint8_t* const given = p.by_tensor.given_scale;
    const float factor = finds_scale ? encoder.factor(amax)
                         : given     ? read<float>(given) * p.by_tensor.given_factor
                                     : p.scale.get(0);
    if ((finds_scale || given) && worker.index == 0) p.scale.set(0, 0, encoder.scale(factor));
    if (!p.by_tensor.encodes) return;
    Pieces(p, p.rows, kShortPiece).for_share(worker, [&](const Tile& piece) {
      if (scanned < p.rows) {
        amax = 0;
        encoder.scan(piece, kShortPiece, &amax);
      }
      encoder.encode(piece, kShortPiece, &amax, &factor);
    });
  });
}

void quantize_columns(const Encoder& encoder, const QuantizeProblem& p, int threads) {
  if (p.columns == 0) return;
  const int64_t padded = round_up(p.columns, kWidestVector);
  const int64_t stride = padded + kThreadGapBytes / sizeof(float);
  const Scratch scratch((threads + 1) * stride * sizeof(float));
  float* const factors = reinterpret_cast<float*>(scratch.data());
  float* const found =
      factors + stride;  // A row for each thread; the first then takes the largest.
  run_team(threads, [&](Worker worker) {
    const int64_t first = worker.share_begin(p.rows);
    const Tile share{{p.x.row(first), p.x.row_bytes},
                     {p.q.row(first), p.q.row_bytes},
                     worker.share_end(p.rows) - first,
                     p.columns,
                     p.x.row_bytes};
    std::fill_n(found + worker.index * stride, padded, 0.0f);
    encoder.scan(share, 1, found + worker.index * stride);
    worker.wait_for_team();
    for (int64_t i = worker.share_begin(padded), end = worker.share_end(padded); i < end; ++i) {
      for (int other = 1; other < worker.team_size; ++other) {
        found[i] = larger(found[i], found[other * stride + i]);
      }
      factors[i] = encoder.factor(found[i]);
      if (i < p.columns) p.scale.set(0, i, encoder.scale(factors[i]));
    }
    worker.wait_for_team();
    encoder.encode(share, 1, found, factors);
  });
}

}  // namespace genai_ops::cpu
