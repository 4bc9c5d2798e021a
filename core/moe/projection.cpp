#include "core/moe/projection.h"

#include <algorithm>
#include <limits>

#include "core/formats.h"
#include "core/gemm/packing.h"

namespace genai_ops {
namespace {

constexpr const char* kPartNames[kProjectionParts] = {"",
                                                      ".weight_scale",
                                                      ".weight_zero_point",
                                                      ".weight_global_scale",
                                                      ".input_order",
                                                      ".input_scale",
                                                      ".input_scale_ub",
                                                      "_bias"};

class ProjectionReader {
 public:
  ProjectionReader(Call& call, const ProjectionArguments& given) : call_(call), given_(given) {}

  Projection read(const Projection* earlier) {
    if (given_.parts.size() != kProjectionParts) {
      call_.fail(given_.name + (" must list " + std::to_string(kProjectionParts)) + " tensors");
    }
    result_.weights.n = given_.n, result_.weights.k = given_.k;
    result_.grouping.axis = GroupAxis::m;
    result_.problem.epilogue = {1, Dtype::f32, Dtype::bf16};
    result_.prologue.dtype = Dtype::bf16;
    given_.recipe == "bf16" ? read_floats() : read_codes();
    if (earlier && earlier->grouping.count != experts()) {
      call_.fail(given_.name + (" has " + std::to_string(experts())) +
                 " experts, but the weight before it has " +
                 std::to_string(earlier->grouping.count));
    }
    result_.problem.x_dtype = result_.prologue.dtype;
    if (auto bias = part(kBias, kFloats, stacked({given_.n}))) {
      const Matrix rows = bias->matrix();
      result_.weights.bias = rows.data, result_.grouping.bias_step = rows.row_bytes;
      result_.problem.epilogue.bias_dtype = bias->dtype();
    }
    for (size_t each = 0; each < kProjectionParts; ++each) {
      if (!given_.parts[each] || is_read_[each]) continue;
      call_.fail(name_of_part(ProjectionPart(each)) +
                 (" is given, but the " + std::string(given_.recipe)) + " recipe has none");
    }
    return result_;
  }

 private:
  int64_t experts() const { return result_.grouping.count; }
  Shape stacked(Shape shape) const {
    if (given_.is_stacked) shape.insert(shape.begin(), experts());
    return shape;
  }
  void count_experts(const Tensor& w) {
    result_.grouping.count = !given_.is_stacked ? 1 : w.dims() ? w.size(0) : 0;
  }

  const char* name_of_part(ProjectionPart which) {
    if (which == kWeight) return given_.name;
    return call_.kept_name(given_.name + std::string(kPartNames[which]));
  }

  Tensor tensor(ProjectionPart which, Dtypes allowed, const char* hint = "") {
    is_read_[which] = true;
    return call_.tensor(given_.parts[which], name_of_part(which), allowed, hint);
  }

  void require_shape(const Tensor& tensor, const Shape& shape) {
    if (tensor.shape() != shape) call_.fail_shape(tensor, "must be " + to_text(shape));
  }

  std::optional<Tensor> part(ProjectionPart which, Dtypes allowed, const Shape& shape) {
    if (!given_.parts[which]) return std::nullopt;
    Tensor found = tensor(which, allowed);
    require_shape(found, shape);
    return found;
  }

  uint8_t* one_for_each(ProjectionPart which, int64_t count) {
    if (!given_.parts[which]) return nullptr;
    Tensor values = tensor(which, kF32);
    if (values.count() != count) {
      call_.fail(values.label() + " must hold " + std::to_string(count) + " values");
    }
    return values.flat();
  }

  void read_floats() {
    Tensor w = tensor(kWeight, kBf16, ", or an ExpertWeights");
    if (given_.is_stacked) call_.require_dims(w, 3, 3, "[E, N, K]");
    count_experts(w);
    require_shape(w, stacked({given_.n, given_.k}));
    if (w.count() >= kCostlyCopy && !w.as_matrix(given_.is_stacked)) {
      call_.warn(w.label() +
                 " is not contiguous along K, so each call copies it; "
                 "call .contiguous() on it once instead");
    }
    result_.weights.w = w.matrix(given_.is_stacked), result_.grouping.w_step = w.stride_bytes(0);
    result_.problem.w_dtype = Dtype::bf16;
  }

  void read_codes() {
    const Format* const format = std::ranges::find(kFormats, given_.recipe, &Format::name);
    // A scale for the whole input would have to be found before any row is quantized.
    const bool can_scale_it =
        given_.sees_whole_input || (!given_.is_stacked && given_.parts[kInputScale]);
    if (format == std::end(kFormats) || (!format->block.rows && !can_scale_it)) {
      call_.fail(given_.name + ("'s recipe is '" + std::string(given_.recipe)) +
                 "', which experts do not take");
    }
    read_packed(*format);
    (result_.is_mixed = format->is_mixed()) ? read_block_scales(*format) : read_scales(*format);
  }

  void read_packed(const Format& format) {
    WeightLayout layout = layout_named(given_.layout);
    const bool is_4_bit = bit_width(format.element) == 4;
    const bool suits =
        format.is_mixed()
            ? layout == kPaddedRows || layout == (is_4_bit ? k16x4 : k16x1)
            : !is_for_mixed_inputs(layout) && (!layout.halved || is_fp8(format.element));
    if (!suits)
      call_.fail(std::string("layout is '") + layout.name + "', which is for another recipe");
    const Dtype stored = is_4_bit ? Dtype::u8 : format.element, held = packed_dtype(layout, stored);
    Tensor w = tensor(kWeight, {&held, 1});
    const int64_t n = given_.n, bytes = bytes_of(format.element, given_.k);
    count_experts(w);
    if (w.shape() != stacked(packed_shape(layout, stored, n, bytes))) {
      call_.fail(w.label() + " is not the packed form of " +
                 (given_.is_stacked ? "experts of " : "") + to_text(Shape{n, given_.k}));
    }
    const int64_t rows = layout.padded_rows(n);
    if (is_for_another_backend(call_, layout, held, given_.k)) {
      if (w.count() >= kCostlyCopy) {
        call_.warn(given_.name + std::string(" is laid out for another back end, so each call "
                                             "converts it; call .to(device) on it once instead"));
      }
      w = unpack(call_, w, layout, experts() * rows, bytes), layout = kPlain;
    }
    result_.weights.w = {w.flat(), layout.row_bytes(stored, bytes)};
    result_.grouping.w_step = rows * result_.weights.w.row_bytes;
    result_.problem.w_layout = layout;
    result_.problem.w_dtype = layout.halved ? held : format.element;
  }

  void read_scales(const Format& format) {
    const int64_t down = format.block.down(given_.n), along = format.block.along(given_.k);
    Tensor scale = tensor(kScale, kF32);
    require_shape(scale, stacked({down, along}));
    result_.weights.w_scale = {scale.flat(), format.block.rows ? along * kScaleBytes : 0,
                               kScaleBytes};
    result_.grouping.w_scale_step = down * along * kScaleBytes;
    result_.problem.blocks = {1, std::max<int64_t>(format.block.rows, 1), format.block.depth};
    if (format.activations == Dtype::bf16) return;
    if (format.element == Dtype::i8 && given_.k > INT32_MAX / (128 * 128)) {
      call_.warn(given_.name +
                 std::string(" has a K of 2^17 or more, so its sums can wrap around"));
    }
    result_.prologue = {result_.problem.w_dtype, format.rule, one_for_each(kInputScale, experts()),
                        one_for_each(kInputCap, 1), nullptr};
  }

  void read_block_scales(const Format& format) {
    const bool is_int4 = format.element == Dtype::i4;
    const int64_t k = given_.k;
    Tensor scale = tensor(kScale, is_int4 ? Dtypes(kFloats) : kBytes);
    const int64_t blocks = scale.dims() >= 3 ? scale.size(-2) : 0;
    const int64_t panels = ceil_div(given_.n, kScalePanelRows);
    const Shape shape = stacked({panels, blocks, kScalePanelRows});
    if (scale.shape() != shape || (k && (!blocks || k % (blocks * kMixedBlockUnit)))) {
      call_.fail(scale.label() + " is not the packed form of its scales");
    }
    if (k > kDeepestMixed) call_.fail(given_.name + std::string(" has a K over 2^22, the limit"));
    Coding& coding = result_.inputs.w;
    coding.block = k ? k / blocks : kMixedBlockUnit;
    const auto of_each_expert = [&](Tensor& values, Dtype dtype) {
      BlockScales scales = scales_in_panels(values.flat(), dtype, blocks);
      scales.step = panels * scales.panel_bytes;
      return scales;
    };
    coding.scale = of_each_expert(scale, is_int4 ? scale.dtype() : format.scale);
    if (auto zero = is_int4 ? part(kZeroPoint, kInt8, shape) : std::nullopt) {
      coding.zero = of_each_expert(*zero, Dtype::i8);
    }
    constexpr Dtype kInt32[] = {Dtype::i32};
    if (auto order = is_int4 ? part(kOrder, kInt32, stacked({k})) : std::nullopt) {
      result_.prologue.orders = order->flat();
    }
    result_.weights.w_scale = {one_for_each(kFactor, experts()), 0, 0};
    result_.grouping.w_scale_step = kScaleBytes;
    result_.inputs.x_in_int8 = given_.in_int8 && bit_width(format.element) == 4;
  }

  Call& call_;
  const ProjectionArguments& given_;
  Projection result_{};
  bool is_read_[kProjectionParts] = {};
};

}  // namespace

Projection read_projection(Call& call, const ProjectionArguments& given,
                           const Projection* earlier) {
  constexpr uint64_t kLongest = uint64_t{1} << 31;
  if (uint64_t(given.n | given.k) >= kLongest) {
    call.fail(given.name + (" is " + to_text(Shape{given.n, given.k})) +
              " for each expert, but both sizes must be from 0 to 2^31 - 1");
  }
  return ProjectionReader(call, given).read(earlier);
}

Activation activation_named(Call& call, std::string_view name, double alpha,
                            std::optional<double> limit) {
  const auto found = std::ranges::find(kActivationNames, name);
  if (found == std::end(kActivationNames)) {
    std::string names;
    for (const char* each : kActivationNames)
      names += (names.empty() ? "" : ", ") + std::string(each);
    call.fail("activation is '" + std::string(name) + "', but must be one of " + names);
  }
  for (const auto& [label, value] : {std::pair{"alpha", alpha}, {"limit", limit.value_or(1)}}) {
    if (!(value > 0)) call.fail(label + (" is " + to_text(value)) + ", but must be above 0");
  }
  return {ActivationKind(found - kActivationNames), float(alpha),
          limit ? float(*limit) : std::numeric_limits<float>::infinity()};
}

}  // namespace genai_ops
