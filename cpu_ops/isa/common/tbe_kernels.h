// Embedding lookups. No load is masked and none passes a row's end: a last, partial vector is moved
// back to end with the row, and gives again what the one before it gave.
//
// `Narrow` is an instruction set of four lanes, for rows shorter than one of `Isa`'s vectors.
#pragma once

#include <type_traits>

#include "cpu_ops/isa/common/row_decoder.h"

namespace genai_ops::cpu {
namespace {

template <int kBytes>
GENAI_INLINE void prefetch_run(const uint8_t* from) {
  GENAI_UNROLL
  for (int at = 0; at < kBytes - 1; at += 64) prefetch_l1(from + at);
  prefetch_l1(from + kBytes - 1);
}

// Sums `kSpan` columns of a bag's rows in registers, from column `first` on.
template <class Isa, RowFormat kFormat, int kSpan, class Decoder = RowDecoder<Isa, kFormat>>
GENAI_INLINE void pool_span(const Bags& bags, int64_t bag, int first, float* out) {
  constexpr int kUnits = ceil_div(kSpan, Decoder::kElements), kVectors = Decoder::kVectors;
  const auto start_of = [](int unit) {
    return min(unit * Decoder::kElements, kSpan - Decoder::kElements);
  };
  const int64_t skipped = first * Decoder::kBits / 8, ahead = bags.rows.ahead;
  const uint8_t* const* const rows = bags.rows.at;
  const float* const weights = bags.weights;
  Decoder decoder(bags.rows.fp8);
  typename Isa::F32 sums[kUnits * kVectors];
  GENAI_UNROLL
  for (int i = 0; i < kUnits * kVectors; ++i) sums[i] = typename Isa::F32{};
  for (int64_t i = bags.offsets[bag], end = bags.offsets[bag + 1]; i < end; ++i) {
    prefetch_run<used_bytes(kFormat, kSpan)>(rows[i + ahead] + skipped);
    decoder.start(rows[i], __builtin_expect(weights != nullptr, 0) ? weights + i : nullptr);
    const uint8_t* const codes = rows[i] + Decoder::kHeader + skipped;
    GENAI_UNROLL
    for (int unit = 0; unit < kUnits; ++unit) {
      decoder.add(codes + start_of(unit) * Decoder::kBits / 8, sums + unit * kVectors);
    }
  }
  GENAI_UNROLL
  for (int unit = 0; unit < kUnits; ++unit) {
    Decoder::put_in_order(sums + unit * kVectors);
    GENAI_UNROLL
    for (int i = 0; i < kVectors; ++i) {
      store(out + first + start_of(unit) + i * Isa::kLanes, sums[unit * kVectors + i]);
    }
  }
}

// The width of the fewest equal spans of whole units, up to `widest`, that overlap by little.
constexpr int span_width(int dim, int unit, int widest) {
  if (dim <= widest) return dim;
  for (int spans = ceil_div(dim, widest);; ++spans) {
    const int width = round_up(ceil_div(dim, spans), unit);
    if (ceil_div(dim, width) * width <= round_up(dim, unit) + dim / 16) return width;
  }
}

template <class Isa, RowFormat kFormat, int kDim, class Decoder = RowDecoder<Isa, kFormat>>
void pool_fixed(const Bags& bags, float* sums) {
  constexpr int kSpan = span_width(kDim, Decoder::kElements, Isa::kRegisters * 3 / 4 * Isa::kLanes);
  for (int64_t bag = 0; bag < bags.count; ++bag, sums += sums_stride(kDim)) {
#pragma GCC unroll 1
    for (int first = 0; first < kDim; first += kSpan) {
      pool_span<Isa, kFormat, kSpan, Decoder>(bags, bag, min(first, kDim - kSpan), sums);
    }
  }
}

template <class Isa, RowFormat kFormat>
void pool_any(const Bags& bags, float* sums) {
  constexpr int kUnit = RowDecoder<Isa, kFormat>::kElements, kLong = 8 * Isa::kLanes;
  const int dim = bags.rows.dim;
  for (int64_t bag = 0; bag < bags.count; ++bag, sums += sums_stride(dim)) {
    int first = 0;
    for (; first + kLong <= dim; first += kLong)
      pool_span<Isa, kFormat, kLong>(bags, bag, first, sums);
    for (; dim - first > kUnit && dim >= 2 * kUnit; first += 2 * kUnit) {
      pool_span<Isa, kFormat, 2 * kUnit>(bags, bag, min(first, dim - 2 * kUnit), sums);
    }
    for (; first < dim; first += kUnit)
      pool_span<Isa, kFormat, kUnit>(bags, bag, min(first, dim - kUnit), sums);
  }
}

// Rows shorter than any vector.
template <class Isa, RowFormat kFormat>
void pool_padded(const Bags& bags, float* out) {
  using Decoder = RowDecoder<Isa, kFormat>;
  Decoder decoder(bags.rows.fp8);
  for (int64_t bag = 0; bag < bags.count; ++bag, out += sums_stride(1)) {
    typename Isa::F32 sums[Decoder::kVectors] = {};
    for (int64_t i = bags.offsets[bag]; i < bags.offsets[bag + 1]; ++i) {
      prefetch_l1(bags.rows.at[i + bags.rows.ahead]);
      const Padded<Decoder::kHeader + Decoder::kBytes> row(bags.rows.at[i],
                                                           used_bytes(kFormat, bags.rows.dim));
      decoder.start(row.bytes, bags.weights ? bags.weights + i : nullptr);
      decoder.add(row.bytes + Decoder::kHeader, sums);
    }
    Decoder::put_in_order(sums);
    std::memcpy(out, sums, sizeof(sums));
  }
}

template <class Isa, RowFormat kFormat, Dtype kResult>
void copy_rows(const TableRows& given, int64_t count, Matrix y) {
  using Decoder = RowDecoder<Isa, kFormat>;
  const TableRows rows = given;
  Decoder decoder(rows.fp8);
  const int64_t last = rows.dim - Decoder::kElements, bytes = used_bytes(kFormat, rows.dim);
  for (int64_t i = 0; i < count; ++i) {
    const uint8_t *const row = rows.at[i], *const later = rows.at[i + rows.ahead];
    uint8_t* const out = y.row(i);
    decoder.start(row, nullptr);
    const auto copy_unit = [&](uint64_t first) __attribute__((always_inline)) {
      typename Isa::F32 values[Decoder::kVectors] = {};
      prefetch_l1(later + first * Decoder::kBits / 8);
      decoder.add(row + Decoder::kHeader + first * Decoder::kBits / 8, values);
      Decoder::put_in_order(values);
      GENAI_UNROLL
      for (int v = 0; v < Decoder::kVectors; ++v) {
        store_floats<Isa, kResult>(out + (first + v * Isa::kLanes) * size_of(kResult), values[v]);
      }
    };
    for (int64_t first = 0; first < last; first += Decoder::kElements) copy_unit(first);
    copy_unit(last);
    prefetch_l1(later + bytes - 1);
  }
}

template <class Isa, Dtype kResult>
void finish_as(const Bags& bags, const float* sums, bool takes_mean, Matrix y) {
  constexpr int64_t kSize = size_of(kResult);
  const int64_t dim = bags.rows.dim, last = dim - Isa::kLanes, count = bags.count;
  for (int64_t bag = 0; bag < count; ++bag, sums += sums_stride(dim)) {
    const int64_t length = bags.offsets[bag + 1] - bags.offsets[bag];
    const float factor = takes_mean && length ? 1.0f / length : 1;
    const auto round = [&](uint8_t* to, int64_t first) {
      store_floats<Isa, kResult>(to + first * kSize,
                                 load<typename Isa::F32>(sums + first) * factor);
    };
    if (last < 0) {
      uint8_t whole[Isa::kLanes * kSize];
      round(whole, 0);
      std::memcpy(y.row(bag), whole, dim * kSize);
      continue;
    }
    for (int64_t first = 0; first < last; first += Isa::kLanes) round(y.row(bag), first);
    round(y.row(bag), last);
  }
}

// What `pick<dim>()` gives, or null if `dim` is none of `kWidths`.
template <const auto& kWidths, size_t kIndex = 0>
PoolKernel kernel_for_width(int dim, auto pick) {
  if constexpr (kIndex == sizeof(kWidths) / sizeof(int)) {
    return nullptr;
  } else {
    return dim == kWidths[kIndex] ? pick.template operator()<kWidths[kIndex]>()
                                  : kernel_for_width<kWidths, kIndex + 1>(dim, pick);
  }
}

template <class Isa, class Narrow>
struct TbeTable {
  template <class Visit>
  static void with_format(RowFormat format, Visit visit) {
    [&]<int... kAll>(std::integer_sequence<int, kAll...>) {
      ((format == RowFormat(kAll) ? visit.template operator()<RowFormat(kAll)>() : void()), ...);
    }(std::make_integer_sequence<int, kRowFormats>{});
  }

  template <RowFormat kFormat, const auto& kWidths>
  static PoolKernel fixed(int dim) {
    return kernel_for_width<kWidths>(dim, []<int kDim>() -> PoolKernel {
      using Fitting = std::conditional_t<(kDim < RowDecoder<Isa, kFormat>::kElements), Narrow, Isa>;
      return pool_fixed<Fitting, kFormat, kDim>;
    });
  }

  static PoolKernel pool(RowFormat format, int dim) {
    PoolKernel kernel = nullptr;
    with_format(format, [&]<RowFormat kFormat>() {
      if constexpr (kFormat <= RowFormat::i8) kernel = fixed<kFormat, kCommonWidths>(dim);
      if constexpr (kFormat == RowFormat::i4) kernel = fixed<kFormat, kInt4Widths>(dim);
      if (kernel) return;
      kernel = dim >= RowDecoder<Isa, kFormat>::kElements      ? pool_any<Isa, kFormat>
               : dim >= RowDecoder<Narrow, kFormat>::kElements ? pool_any<Narrow, kFormat>
                                                               : pool_padded<Narrow, kFormat>;
    });
    return kernel;
  }

  static CopyKernel copy(RowFormat format, int dim, Dtype y_dtype) {
    CopyKernel kernel = nullptr;
    with_format(format, [&]<RowFormat kFormat>() {
      for_each_float([&]<Dtype kResult>() {
        if (kResult != y_dtype) return;
        if (dim >= RowDecoder<Narrow, kFormat>::kElements)
          kernel = copy_rows<Narrow, kFormat, kResult>;
        if (dim >= RowDecoder<Isa, kFormat>::kElements) kernel = copy_rows<Isa, kFormat, kResult>;
      });
    });
    return kernel;
  }

  static void finish(const Bags& bags, const float* sums, bool takes_mean, Matrix y,
                     Dtype y_dtype) {
    for_each_float([&]<Dtype kResult>() {
      if (kResult != y_dtype) return;
      (bags.rows.dim < Isa::kLanes ? finish_as<Narrow, kResult>
                                   : finish_as<Isa, kResult>)(bags, sums, takes_mean, y);
    });
  }

  static constexpr TbeKernels kKernels{pool, copy, finish, Isa::kRegisters == 32 ? 8 : 16};
};

}  // namespace
}  // namespace genai_ops::cpu
