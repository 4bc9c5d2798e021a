// Packs a weight, with all that goes with it, into one buffer.
#include "c_api/weight.h"

#include <algorithm>

#include "core/gemm/packing.h"

namespace genai_ops::c_api {
namespace {

class Packer {
 public:
  Packer(CCaller& caller, Call& call, const genai_ops_pack_args& args)
      : caller_(caller),
        call_(call),
        args_(args),
        weight_(std::make_unique<genai_ops_weight>(
            caller.context(), caller.arena(args.storage, args.storage_bytes))) {}

  std::unique_ptr<genai_ops_weight> run() && {
    genai_ops_weight& w = *weight_;
    const bool is_float = args_.recipe && args_.recipe == std::string_view("bf16");
    w.format = is_float ? nullptr : &recipe_named(args_.recipe, ", bf16");
    const Dtype element = is_float ? Dtype::bf16 : w.format->element;
    refuse_what_the_recipe_lacks(element);
    const Handle codes = caller_.argument(args_.codes, "codes");
    const Handle scales = is_float ? Handle{} : caller_.argument(args_.scales, "scales");
    const Handle zero_points = caller_.optional(args_.zero_points, "zero_points");
    const Handle factor = caller_.optional(args_.factor, "factor");
    const Handle bias = caller_.optional(args_.bias, "bias");
    caller_.require_apart(w.storage, "storage");

    add_codes(codes, element);
    if (w.format) w.format->is_mixed() ? add_block_scales(scales, zero_points) : add_scales(scales);
    if (factor) add_copy(kFactor, read(factor, kF32, stacked({1})));
    if (bias) add_copy(kBias, read(bias, kFloats, stacked({w.n})));
    w.projection = read_projection(call_,
                                   {"codes", w.handles(), w.n, w.k, w.recipe(), w.layout->name,
                                    w.in_int8, w.is_stacked, !w.is_stacked},
                                   nullptr);
    return std::move(weight_);
  }

 private:
  void refuse_what_the_recipe_lacks(Dtype element) {
    const Format* const format = weight_->format;
    const std::string recipe = weight_->recipe();
    const auto allow = [&](bool is_allowed, const void* given, const std::string& name) {
      if (given && !is_allowed) refuse(name + " is given, but the " + recipe + " recipe has none");
    };
    allow(format, args_.scales, "scales");
    allow(element == Dtype::i4, args_.zero_points, "zero_points");
    allow(format && format->tensor_scale, args_.factor, "factor");
    weight_->in_int8 = args_.activations;
    if (weight_->in_int8 && (bit_width(element) != 4 || std::strcmp(args_.activations, "int8"))) {
      refuse("activations is '" + std::string(args_.activations) + "', but with the " + recipe +
             " recipe it must be NULL" + (bit_width(element) == 4 ? " or 'int8'" : ""));
    }
  }

  Shape stacked(Shape shape) const {
    if (weight_->is_stacked) shape.insert(shape.begin(), groups_);
    return shape;
  }

  // Sizes of 1 may be left out, or added.
  Tensor read(Handle handle, Dtypes allowed, const Shape& shape) {
    const Tensor tensor = call_.tensor(handle, "", allowed);
    Shape given = tensor.shape(), wanted = shape;
    std::erase(given, 1), std::erase(wanted, 1);
    if (given != wanted) call_.fail_shape(tensor, codes_label_ + " needs " + to_text(shape));
    return tensor.shape() == shape ? tensor : tensor.reshaped(shape);
  }

  View& add(ProjectionPart part, const char* name, Dtype dtype, const Shape& shape) {
    uint8_t* const data = weight_->storage.take(bytes_in(name, shape, dtype));
    return weight_->parts[part].emplace(View::contiguous(name, dtype, data, shape));
  }

  void add_copy(ProjectionPart part, const Tensor& from) {
    caller_.copy(caller_.tensor(add(part, from.name(), from.dtype(), from.shape())), from);
  }

  // Packs each matrix of `plain` into an equal share of `to`.
  void pack_into(const View& to, Tensor plain, const WeightLayout& layout) {
    const Matrix first = plain.matrix(weight_->is_stacked);
    for (int64_t group = 0; plain.count() && group < groups_; ++group) {
      const Matrix rows{first.data + group * plain.stride_bytes(0), first.row_bytes};
      uint8_t* const packed = to.data + group * (to.extent_bytes() / groups_);
      call_.launch(&Backend::pack, PackProblem{layout, plain.dtype(), plain.size(-2),
                                               plain.size(-1), rows, packed, false});
    }
  }

  void add_codes(Handle handle, Dtype element) {
    genai_ops_weight& w = *weight_;
    const Dtype dtype = stored(element);
    const Tensor codes = call_.tensor(handle, "", {&dtype, 1});
    call_.require_dims(codes, 2, 3, "[N, K] or [G, N, K]");
    codes_label_ = codes.label();
    w.is_stacked = codes.dims() == 3, groups_ = w.is_stacked ? codes.size(0) : 1;
    w.n = codes.size(-2), w.k = codes.size(-1) * (bit_width(element) == 4 ? 2 : 1);
    if (!w.format) return add_copy(kWeight, codes);
    const Backend& backend = call_.backend();
    w.layout = &backend.layout_for(
        {backend.target, dtype, w.k, w.format->has_fp8_rows(), w.format->is_mixed()});
    const Shape shape = stacked(packed_shape(*w.layout, dtype, w.n, codes.size(-1)));
    pack_into(add(kWeight, "codes", packed_dtype(*w.layout, dtype), shape), codes, *w.layout);
  }

  void add_scales(Handle scales) {
    const ScaleBlock block = weight_->format->block;
    add_copy(kScale,
             read(scales, kF32, stacked({block.down(weight_->n), block.along(weight_->k)})));
  }

  // The scales' shape gives the block.
  void add_block_scales(Handle scale_handle, Handle zero_points) {
    const Format& format = *weight_->format;
    const Dtype own = stored(format.scale);
    const bool is_int4 = format.element == Dtype::i4;
    const Dtypes allowed = is_int4 ? Dtypes(kFloats) : Dtypes(&own, 1);
    const Tensor scales = call_.tensor(scale_handle, "", allowed);
    const int64_t n = weight_->n, k = weight_->k, blocks = scales.dims() ? scales.size(-1) : 0;
    if (k ? !blocks || k % (blocks * kMixedBlockUnit) : blocks) {
      call_.fail_shape(scales, "its last size must cut K, " + std::to_string(k) +
                                   ", into blocks that are a multiple of " +
                                   std::to_string(kMixedBlockUnit));
    }
    const auto add_panels = [&](ProjectionPart part, const Tensor& plain) {
      const Dtype dtype = plain.dtype() == Dtype::e4m3fn ? Dtype::u8 : plain.dtype();
      const Shape shape = stacked({ceil_div(n, kScalePanelRows), blocks, kScalePanelRows});
      const int64_t size = size_of(dtype);
      pack_into(add(part, plain.name(), dtype, shape), plain,
                size == 1   ? k16x1
                : size == 2 ? k16x2
                            : k16x4);
    };
    add_panels(kScale, read(scale_handle, allowed, stacked({n, blocks})));
    if (zero_points) add_panels(kZeroPoint, read(zero_points, kInt8, stacked({n, blocks})));
  }

  CCaller& caller_;
  Call& call_;
  const genai_ops_pack_args& args_;
  std::unique_ptr<genai_ops_weight> weight_;
  std::string codes_label_;
  int64_t groups_ = 1;
};

// It checks every argument, before anything is written.
size_t storage_needed(const char* function, const genai_ops_context* context,
                      const genai_ops_pack_args& args) {
  CCaller caller(required(context, "context"), {}, true);
  Call call(caller, function);
  return Packer(caller, call, args).run()->storage.bytes_needed();
}

}  // namespace

const Format& recipe_named(const char* recipe, const char* others) {
  const std::string_view name = &required(recipe, "recipe");
  std::string names;
  for (const Format& format : kFormats) {
    if (name == format.name) return format;
    names += (names.empty() ? "" : ", ") + std::string(format.name);
  }
  refuse("recipe is '" + std::string(name) + "', but must be one of " + names + others);
}

const genai_ops_weight& usable_weight(const CCaller& caller, const genai_ops_weight* weight,
                                      const std::string& name) {
  const genai_ops_context& context = caller.context();
  if (required(weight, name).backend != context.backend.gemm ||
      weight->target != context.backend.target || weight->device != context.device) {
    refuse(name + " was packed for another back end or device than the context's");
  }
  caller.require_apart(weight->storage, "a weight's storage");
  return *weight;
}

}  // namespace genai_ops::c_api

using namespace genai_ops;
using namespace genai_ops::c_api;

List genai_ops_weight::handles() const {
  List all;
  for (const auto& part : parts) all.push_back(part ? part->handle() : Handle{});
  return all;
}

genai_ops_status genai_ops_packed_bytes(const genai_ops_context* context,
                                        const genai_ops_pack_args* args, size_t* bytes) {
  const char* const function = __func__;
  return status_of(function, [&] {
    required(bytes, "bytes") = storage_needed(function, context, copy_of(args, "args"));
  });
}

genai_ops_status genai_ops_pack(const genai_ops_context* context, const genai_ops_launch* launch,
                                const genai_ops_pack_args* given, genai_ops_weight** weight) {
  const char* const function = __func__;
  if (weight) *weight = nullptr;
  return run(function, context, launch, [&](CCaller& caller, Call& call) {
    const genai_ops_pack_args args = copy_of(given, "args");
    if (caller.only_measures()) return void(Packer(caller, call, args).run());
    required(weight, "weight");
    const size_t needed = storage_needed(function, context, args);
    if ((args.storage || context->is_gpu()) && (args.storage ? args.storage_bytes : 0) < needed) {
      throw BufferTooSmall("storage", args.storage, args.storage_bytes, needed);
    }
    *weight = Packer(caller, call, args).run().release();
  });
}

void genai_ops_destroy_weight(genai_ops_weight* weight) { delete weight; }
