// The forward pass of the TBE module.
#include "core/sparse/tbe_op.h"

#include <cstring>

#include "core/huge_pages.h"
#include "core/ops.h"

namespace genai_ops {
namespace {

// `layout` has these for each feature, as python/genai_ops/tbe/layout.py writes them.
struct Placement {
  int64_t start, rows, row_bytes, dim, format, remapping_start, remapping_size;
};
constexpr size_t kPlacementFields = sizeof(Placement) / sizeof(int64_t);

bool is_inside(int64_t start, int64_t count, int64_t size, int64_t room) {
  return start >= 0 && start <= room && count >= 0 && size > 0 && count <= (room - start) / size;
}

std::vector<TbeFeature> features_of(const Call& call, const List& layout, Tensor& tables,
                                    Tensor& remappings) {
  std::vector<int64_t> numbers(layout.size(), -1);
  for (size_t i = 0; i < layout.size(); ++i) call.caller().read(layout[i], numbers[i]);
  if (numbers.empty() || numbers.size() % kPlacementFields) call.fail("layout is incomplete");
  uint8_t *const bytes = tables.flat(), *const mapped = remappings.flat();
  std::vector<TbeFeature> features;
  features.reserve(numbers.size() / kPlacementFields);
  int64_t column = 0;
  for (size_t i = 0; i < numbers.size() / kPlacementFields; ++i) {
    const auto at = read<Placement>(reinterpret_cast<const uint8_t*>(numbers.data()), i);
    const RowFormat format = RowFormat(at.format);
    const bool remaps = at.remapping_size >= 0;
    if (uint64_t(at.format) >= kRowFormats || at.dim < 1 || at.dim > kWidestRow ||
        at.dim * code_bits(format) % 8 || at.row_bytes < used_bytes(format, at.dim) ||
        !is_inside(at.start, at.rows, at.row_bytes, tables.count()) ||
        (remaps && !is_inside(at.remapping_start, at.remapping_size, 1, remappings.count()))) {
      call.fail("feature " + std::to_string(i) + " does not fit " + tables.label() + " and " +
                remappings.label());
    }
    const uint8_t* const own =
        at.remapping_size > 0 ? mapped + at.remapping_start * size_of(remappings.dtype()) : nullptr;
    features.push_back({{bytes + at.start, at.row_bytes},
                        at.rows,
                        {own, remappings.dtype()},
                        remaps ? at.remapping_size : at.rows,
                        column,
                        int32_t(at.dim),
                        format});
    column += at.dim;
  }
  return features;
}

// The shape of the result.
Shape place_results(const Call& call, std::vector<TbeFeature>& features, const TbeProblem& p) {
  const TbeFeature first = features[0];
  const bool copies = p.y_dtype == Dtype::u8;
  if (p.pooling != Pooling::none && !copies) {
    return {p.batch, features.back().column + features.back().dim};
  }
  for (TbeFeature& feature : features) {
    if (p.pooling != Pooling::none || feature.dim != first.dim ||
        (copies && feature.format != first.format)) {
      call.fail(copies ? "the tables do not suit the pooling_mode and output_dtype"
                       : "the tables differ in their dim, which they may only with pooling");
    }
    feature.column = 0;
  }
  return {p.index_count, copies ? used_bytes(first.format, first.dim) : first.dim};
}

// Says where the first fault is. After a repair, its value is gone.
std::string fault_text(const TbeProblem& p, const uint64_t* first_faults, const Tensor& indices,
                       const Tensor& offsets, const TbeArguments& given) {
  const Tensor host_indices = indices.on_host(), host_offsets = offsets.on_host();
  const Counts starts{host_offsets.data(), offsets.dtype()};
  const auto item = [&](const Tensor& tensor, int64_t at) {
    const std::string name = tensor.name() + ("[" + std::to_string(at) + "]");
    if (p.bounds != Bounds::fatal) return name + " was out of range";
    return name + " is " + std::to_string(Counts{tensor.data(), tensor.dtype()}[at]);
  };
  const auto place = [&](int64_t bag) {
    const int64_t feature = bag / p.batch;
    return ", in bag " + std::to_string(bag % p.batch) + " of feature " + std::to_string(feature) +
           " (table " + given.table_name(feature) + ")";
  };
  if (first_faults[0]) {
    const int64_t at = p.bags() + 1 - first_faults[0];
    return item(host_offsets, at) + (p.batch ? place(std::max<int64_t>(at - 1, 0)) : "") +
           ", but offsets must rise from 0 or more to the number of indices, " +
           std::to_string(p.index_count);
  }
  const int64_t at = p.index_count - first_faults[1];
  int64_t bag = 0;
  while (starts[bag + 1] <= at) ++bag;
  return item(host_indices, at) + place(bag) + ", but must be -1 or from 0 to below " +
         std::to_string(p.features[bag / p.batch].limit);
}

// Repairs reach the caller's tensor through a copy too. As those in place, autograd does not see
// them.
void write_back(Caller& caller, Handle given, const Tensor& used) {
  if (given.object == used.handle().object) return;
  const Tensor original = caller.tensor(given, used.name());
  if (!original.overlaps_itself()) caller.copy(original, used);
}

Tensor tbe_lookup(Call& call, Handle tables_, Handle remappings_, Handle indices, Handle offsets,
                  Handle per_sample_weights, Handle warnings, List layout, List names,
                  int64_t pooling, int64_t bounds, Dtype output_dtype, int64_t exponent_bits,
                  int64_t exponent_bias) {
  call.set_name("IntNBitTableBatchedEmbeddingBagsCodegen");
  Tensor tables = call.tensor(tables_, "weights", kBytes);
  Tensor remappings = call.tensor(remappings_, "index_remapping", kIndices);
  std::vector<TbeFeature> features = features_of(call, layout, tables, remappings);
  if (uint64_t(pooling) > 2 || uint64_t(bounds) > 3 || exponent_bits < 1 ||
      exponent_bits > kMostExponentBits || exponent_bias < 0 || exponent_bias > kMostExponentBias ||
      names.size() != features.size()) {
    call.fail("a mode, the FP8 format or the list of names is out of range");
  }
  const auto table_name = [&](int64_t feature) { return call.caller().text(names[feature]); };
  return look_up(call, std::move(features), warnings,
                 {indices, offsets, per_sample_weights, pooling, bounds, output_dtype,
                  exponent_bits, exponent_bias, table_name});
}

// A lookup touches another page for each row. Call this before the tables are written.
Results advise_huge_pages(Call& call, Handle tensor_) {
  const Tensor tensor = call.tensor(tensor_, "tensor", kBytes);
  if (tensor.is_cpu() && tensor.is_contiguous()) use_huge_pages(tensor.data(), tensor.count());
  return {};
}

}  // namespace

Tensor look_up(Call& call, std::vector<TbeFeature> features, Handle fault_count,
               const TbeArguments& given) {
  Tensor indices = call.tensor(given.indices, "indices", kIndices);
  Tensor offsets = call.tensor(given.offsets, "offsets", kIndices);
  auto weights = call.optional_tensor(given.per_sample_weights, "per_sample_weights", kFloats);
  constexpr Dtype kCount[] = {Dtype::i64};
  const Tensor warnings = call.tensor(fault_count, "bounds_check_warning", kCount);
  call.require_one_value(warnings);
  call.require_dims(indices, 1, 1, "[indices]");
  const int64_t count = features.size();
  if (offsets.dims() != 1 || offsets.count() == 0 || (offsets.count() - 1) % count) {
    call.fail_shape(offsets, "must hold " + std::to_string(count) + " * batch + 1 values");
  }
  if (offsets.dtype() == Dtype::i32 && indices.count() > INT32_MAX) {
    call.fail("offsets is int32, which cannot reach the end of " + indices.label());
  }
  if (weights && Pooling(given.pooling) == Pooling::none) {
    call.fail("per_sample_weights is given, but PoolingMode.NONE has no sum to weight");
  }
  if (weights && weights->shape() != indices.shape()) {
    call.fail_shape(*weights, "indices has " + to_text(indices.shape()));
  }
  if (weights) weights = weights->converted(Dtype::f32);

  constexpr Dtype kResults[] = {Dtype::bf16, Dtype::f16, Dtype::f32, Dtype::u8};
  TbeProblem p{};
  p.features = features.data(), p.feature_count = count;
  p.batch = (offsets.count() - 1) / count, p.index_count = indices.count();
  p.indices = {indices.flat(), indices.dtype()}, p.offsets = {offsets.flat(), offsets.dtype()};
  // Otherwise the repair of an index could move an offset that has been checked.
  if (indices.may_overlap(offsets)) call.fail("indices and offsets share memory");
  p.weights = weights ? weights->flat() : nullptr;
  p.pooling = Pooling(given.pooling), p.bounds = Bounds(given.bounds);
  p.fp8 = {int32_t(7 - given.exponent_bits), int32_t(given.exponent_bias)};
  p.y_dtype = call.require_dtype(given.output_dtype, "output_dtype", kResults);
  Tensor y = indices.new_empty(place_results(call, features, p), p.y_dtype, "output");
  p.y = y.matrix();

  uint64_t faults[3] = {};
  std::optional<Tensor> on_device;
  if (!indices.is_cpu()) on_device = indices.new_empty({2}, Dtype::i64, "faults");
  p.fault_count = on_device ? reinterpret_cast<uint64_t*>(warnings.data()) : faults;
  p.first_faults = on_device ? reinterpret_cast<uint64_t*>(on_device->data()) : faults + 1;
  call.launch(&Backend::tbe, p);

  const bool fatal = p.bounds == Bounds::fatal;
  if (!on_device) write(warnings.data(), 0, faults[0]);
  if (on_device && fatal && call.can_wait())
    std::memcpy(faults + 1, on_device->on_host().data(), 16);
  if (!fatal && (on_device || faults[0]))
    write_back(call.caller(), given.indices, indices),
        write_back(call.caller(), given.offsets, offsets);
  if ((faults[1] || faults[2]) && (fatal || p.bounds == Bounds::warning)) {
    const std::string text = fault_text(p, faults + 1, indices, offsets, given);
    if (fatal) call.fail(text);
    call.warn(text + "; bad indices became 0, and bad offsets were clamped");
  }
  return y;
}

Ops tbe_ops() { return {{"_tbe_lookup", tbe_lookup}, {"advise_huge_pages", advise_huge_pages}}; }

}  // namespace genai_ops
