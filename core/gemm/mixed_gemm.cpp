#include "core/gemm/mixed_gemm.h"

namespace genai_ops {
namespace {

constexpr Dtype kE4m3[] = {Dtype::e4m3fn};
constexpr Dtype kE8m0Bytes[] = {Dtype::e8m0, Dtype::u8, Dtype::i8};
constexpr Dtype kE4m3Bytes[] = {Dtype::e4m3fn, Dtype::u8, Dtype::i8};

}  // namespace

MixedInputGemm::MixedInputGemm(Call& call, Tensor x, Dtype x_element, Tensor w, Dtype w_element)
    : Gemm(call, std::move(x), std::move(w)) {
  x_element_ = x_element, w_element_ = w_element;
  problem.mixed = &inputs;
}

void MixedInputGemm::set_block(const Tensor& scale, int64_t blocks) {
  const int64_t k = group.k;
  if (k > kDeepestMixed) call_.fail(x_.label() + " has a K over 2^22, which is the limit");
  if (k ? blocks < 1 || k % (2 * blocks) : blocks > 1) {
    call_.fail(scale.label() + " has " + std::to_string(blocks) + " groups along K, but K is " +
               std::to_string(k) + ", and must fill whole groups of an even size");
  }
  const int64_t block = k ? k / blocks : kMixedBlockUnit;
  inputs.w.block = round_up(block, kMixedBlockUnit);
  if (block % kMixedBlockUnit) pad_groups(block);
}

// X is padded with zeros, so it does not matter what W's padding stands for.
void MixedInputGemm::pad_groups(int64_t block) {
  const int64_t blocks = group.k / block, padded = inputs.w.block.value;
  if (w_.count() >= kCostlyCopy) {
    call_.warn("the groups have " + std::to_string(block) + " elements, so each call copies " +
               w_.label() + "; a multiple of " + std::to_string(kMixedBlockUnit) +
               " needs no copy");
  }
  const auto pad = [&](Tensor& codes, int64_t per_item) {
    Shape shape = codes.shape();
    shape.back() = blocks * padded / per_item;
    const Tensor split = codes.reshaped({codes.rows(), blocks, block / per_item});
    codes = call_.caller().padded(call_.caller().contiguous(split), (padded - block) / per_item);
    codes = codes.reshaped(shape);
  };
  pad(x_, 1), pad(w_, 2);
  group.k = blocks * padded, is_padded_ = true;
  if (group.k > kDeepestMixed) call_.fail("K is over 2^22 once its groups are padded");
}

BlockScales MixedInputGemm::group_scales(Tensor& scale, int64_t blocks) const {
  const int64_t size = size_of(scale.dtype());
  const bool is_3d = scale.dims() == 3;
  BlockScales scales = BlockScales::strided(
      scale.data(), scale.dtype(), scale.stride_bytes(1 + is_3d), scale.stride_bytes(is_3d));
  // A stride means nothing where its size is 1, but the kernels like adjacent rows.
  if (group.n == 1) scales.row_bytes = size;
  scales.step = is_3d ? scale.stride_bytes(0) : blocks * scale.stride_bytes(0);
  return scales;
}

void MixedInputGemm::int4_scales(Handle scale_object, const char* scale_name, Handle zero_object,
                                 const char* zero_name) {
  Tensor& scale = keep(call_.tensor(scale_object, scale_name, kFloats));
  Tensor& zero = keep(call_.tensor(zero_object, zero_name, kFloats));
  const int64_t groups = w_groups();
  const bool is_3d = w_by_group_ && scale.dims() == 3;
  const bool fits = is_3d ? scale.size(0) == groups
                          : scale.dims() == 2 && (!groups || scale.size(0) % groups == 0);
  if (!fits || scale.size(-1) != group.n) {
    const std::string n = std::to_string(group.n), count = std::to_string(groups);
    call_.fail_shape(
        scale,
        w_.label() + " needs " +
            (w_by_group_ ? "[" + count + ", Kg, " + n + "] or [" + count + " * Kg, " : "[Kg, ") +
            n + "], for Kg groups along K");
  }
  if (zero.shape() != scale.shape()) call_.fail_shape(zero, "must match " + scale.label());
  const int64_t blocks = is_3d ? scale.size(1) : groups ? scale.size(0) / groups : 1;
  inputs.w.scale = group_scales(scale, blocks), inputs.w.zero = group_scales(zero, blocks);
  set_block(scale, blocks);
}

void MixedInputGemm::fp8_table(Handle object) {
  constexpr int64_t kEntries = 8;
  Tensor& table = keep(call_.tensor(object, "w_scale_group", kE4m3));
  if (table.dims() != w_.dims() + 1 || table.size(-1) != group.n || table.size(-2) != kEntries ||
      (w_by_group_ && table.size(0) != w_groups())) {
    call_.fail_shape(table, w_.label() + " needs [" +
                                (w_by_group_ ? std::to_string(w_groups()) + ", " : "") + "Kg, 8, " +
                                std::to_string(group.n) + "], from preshuffle_i4");
  }
  // Its memory is [Kg, N, 8], and the last entry is the negated scale.
  const uint8_t* const last = table.count() ? table.flat() + kEntries - 1 : nullptr;
  inputs.w.scale = BlockScales::strided(last, Dtype::e4m3fn, kEntries, kEntries * group.n);
  inputs.w.scale.step = table.size(-3) * kEntries * group.n;
  inputs.w.has_fp8_table = true;
  set_block(table, table.size(-3));
}

void MixedInputGemm::shuffled(Shuffle shuffle) {
  if (is_padded_) {
    call_.fail(w_.name() + std::string(" is preshuffled, so its groups must be a multiple of ") +
               std::to_string(kMixedBlockUnit));
  }
  if (!can_shuffle(shuffle, group.n, group.k)) return;
  inputs.w.shuffle = shuffle;
  w_.flat();
}

BlockScales MixedInputGemm::microscale(Tensor& scale, Dtype dtype, bool is_w, bool is_plain) {
  const int64_t rows = is_w ? group.n : group.m, columns = group.k / inputs.w.block.value;
  const bool by_group = is_w && w_by_group_;
  if (is_plain && !is_w) {
    const Matrix all = scale.matrix();
    return BlockScales::strided(all.data, dtype, all.row_bytes, 1);
  }
  if (is_plain) {
    BlockScales scales = BlockScales::strided(scale.data(), dtype, scale.stride_bytes(by_group),
                                              scale.stride_bytes(by_group + 1));
    scales.step = by_group ? scale.stride_bytes(0) : 0;
    return scales;
  }
  BlockScales scales = BlockScales::blocked(scale.flat(), dtype, columns);
  scales.bytes = scale.count();
  if (grouping_ && !by_group) return scales;  // The groups' sizes say how many it needs.
  const int64_t size = swizzled_size(rows, columns), groups = by_group ? w_groups() : 1;
  if (scale.count() != size * groups) {
    call_.fail(scale.label() + " has " + std::to_string(scale.count()) + " values, but " +
               (is_w ? w_ : x_).label() + " needs " + std::to_string(size * groups) + ": " +
               to_text(Shape{rows, columns}) + " scales" + (by_group ? " for each group" : "") +
               ", blocked as to_blocked gives them");
  }
  scales.step = by_group ? size : 0;
  return scales;
}

void MixedInputGemm::microscales(Handle x_object, Handle w_object, Dtype dtype, int64_t block,
                                 Handle starting_rows) {
  const bool is_mx = dtype == Dtype::e8m0;
  const char* const hint = is_mx ? "; NVFP4 needs a global_scale" : ", since global_scale is given";
  Tensor& x = keep(call_.tensor(x_object, "x_scale", is_mx ? kE8m0Bytes : kE4m3Bytes, hint));
  Tensor& w = keep(call_.tensor(w_object, "w_scale", is_mx ? kE8m0Bytes : kE4m3Bytes, hint));
  if (group.k % block) {
    call_.fail(x_.label() + " has a K of " + std::to_string(group.k) +
               ", which must fill whole blocks of " + std::to_string(block));
  }
  const int64_t columns = group.k / block;
  set_block(w, columns);
  inputs.x.block = inputs.w.block = block;

  // Plain scales have their codes' shape. If they need no padding, so may blocked ones: those of
  // MSLK's quantizers are int8, and its callers keep those of grouped rows in two dimensions.
  const auto is_plain = [&](const Tensor& scale, Shape shape, int64_t rows, bool if_either) {
    shape.back() = columns;
    return is_mx && !(grouping_ && grouping_->axis == GroupAxis::k) && scale.shape() == shape &&
           (rows * columns != swizzled_size(rows, columns) || if_either);
  };
  const bool w_is_plain = is_plain(w, w_.shape(), group.n, w.dtype() != Dtype::i8);
  const bool x_if_either =
      grouping_ ? w_is_plain && x_element_ == Dtype::e2m1 : x.dtype() != Dtype::i8;
  const bool x_is_plain = is_plain(x, x_.shape(), group.m, x_if_either) ||
                          is_plain(x, Shape{group.m, columns}, group.m, x_if_either);
  inputs.x.scale = microscale(x, dtype, false, x_is_plain);
  inputs.w.scale = microscale(w, dtype, true, w_is_plain);
  if (!grouping_) return;
  const Tensor* starts = nullptr;
  if (starting_rows) {
    Tensor& given = keep(call_.tensor(starting_rows, "starting_row_after_padding", kIndices));
    if (given.shape() != Shape{grouping_->count + 1}) {
      call_.fail_shape(given, w_.label() + " needs " + to_text(Shape{grouping_->count + 1}));
    }
    inputs.x_scale_rows = {given.flat(), given.dtype()}, starts = &given;
  }
  check_groups(starts);
}

void MixedInputGemm::check_groups(const Tensor* starting_rows) {
  call_.check_counts(*sizes_, [this, starting_rows](const Tensor& on_host) {
    MixedGemm gemm(problem, group);
    gemm.grouping = *grouping_;
    if (starting_rows) gemm.inputs.x_scale_rows.data = starting_rows->on_host().data();
    const Counts sizes{on_host.data(), on_host.dtype()};
    Span span{};
    for (int64_t i = 0, sum = 0; i < on_host.count(); ++i, sum += gemm.padded_size(span.size)) {
      span = clamped_span(sizes, grouping_->cumulative, i, span.start + span.size, gemm.total());
      if (gemm.fits(gemm.place(i, span, sum))) continue;
      const std::string given =
          on_host.name() + ("[" + std::to_string(i)) + "] is " + std::to_string(sizes[i]);
      const int64_t block = inputs.w.block.value;
      const bool along_k = grouping_->axis == GroupAxis::k;
      if (along_k && (span.start + span.size) % block) {
        call_.fail(given + ", but groups along K must be whole blocks of " + std::to_string(block));
      }
      call_.fail((along_k ? "x_scale or w_scale" : "x_scale") +
                 (" lacks the scales of the group where " + given) +
                 "; each group's are blocked alone, and then joined");
    }
  });
}

void MixedInputGemm::panel_scales(Tensor scale, Dtype dtype, std::optional<Tensor> zero_point) {
  const int64_t blocks = scale.dims() == 3 ? scale.size(1) : 0;
  const Shape shape{ceil_div(group.n, kScalePanelRows), blocks, kScalePanelRows};
  if (scale.shape() != shape || (group.k && (!blocks || group.k % (blocks * kMixedBlockUnit))) ||
      (zero_point && zero_point->shape() != shape)) {
    call_.fail(scale.label() + " is not the packed form of the scales of " + w_label());
  }
  inputs.w.scale = scales_in_panels(scale.flat(), dtype, blocks);
  if (zero_point) inputs.w.zero = scales_in_panels(zero_point->flat(), Dtype::i8, blocks);
  set_block(scale, blocks);
}

void MixedInputGemm::x_row_scales(Handle scale) {
  x_scale_ = call_.tensor(scale, "x_scale", kF32);
  group.x_scale = genai_ops::row_scales(call_, *x_scale_, x_);
}

void MixedInputGemm::w_row_scales(Handle scale) {
  weight_scales(scale);
  if (w_by_group_) grouping_->w_scale_step = group.n * kScaleBytes;
}

void MixedInputGemm::global_scale(Tensor given) {
  Tensor& scale = w_scale_.emplace(std::move(given));
  const bool by_group = grouping_ && scale.count() != 1;
  by_group ? require_count(call_, scale, *sizes_, grouping_->count, "group")
           : call_.require_one_value(scale);
  group.w_scale = {scale.flat(), 0, 0};
  if (by_group) grouping_->w_scale_step = kScaleBytes;
}

}  // namespace genai_ops
