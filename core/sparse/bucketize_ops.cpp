// The bucketize ops.
#include "core/arguments.h"
#include "core/ops.h"

namespace genai_ops {
namespace {

using nb::handle;

Counts counts_of(Tensor& tensor) { return {tensor.flat(), tensor.dtype()}; }
Counts counts_of(std::optional<Tensor>& tensor) { return tensor ? counts_of(*tensor) : Counts{}; }

// `problem(values, index)` says what is wrong with a value, or nothing.
template <class Problem>
Call::CountsCheck each_value(const Call& call, Problem problem) {
  return [&call, problem](const Tensor& tensor) {
    const Counts values{tensor.data(), tensor.dtype()};
    for (int64_t i = 0, count = tensor.count(); i < count; ++i) {
      if (const char* const wanted = problem(values, i)) {
        call.fail(tensor.name() + ("[" + std::to_string(i) + "] is ") + std::to_string(values[i]) +
                  ", but " + wanted);
      }
    }
  };
}

// Sizes that share out `total`, as `whole` names it.
Call::CountsCheck adding_up_to(const Call& call, int64_t total, const Tensor& whole) {
  return [&call, total, whole](const Tensor& tensor) {
    uint64_t sum = 0;
    each_value(call, [&](const Counts& values, int64_t i) {
      if (sum <= uint64_t(total)) sum += values[i];
      return values[i] < 0 ? "must not be negative" : nullptr;
    })(tensor);
    if (sum == uint64_t(total)) return;
    call.fail(tensor.name() +
              (" adds up to " + (sum > uint64_t(total) ? "more than " + std::to_string(total)
                                                       : std::to_string(sum))) +
              ", but " + whole.name() + " has " + std::to_string(total) + " values");
  };
}

void require_reach(const Call& call, const Tensor& indices) {
  if (indices.dtype() == Dtype::i32 && indices.count() > INT32_MAX) {
    call.fail(indices.label() + " is int32, which cannot number so many places");
  }
}

// Returns the six results of the inference op.
nb::tuple bucketize(const char* op, handle lengths_, handle indices_, bool bucketize_pos,
                    bool sequence, handle block_sizes_, int64_t my_size, handle weights_,
                    handle batch_size_per_feature, handle block_bucketize_pos, bool wants_mapping,
                    bool keep_orig_idx, handle total_num_blocks, handle keep_per_feature) {
  Call call(op);
  constexpr Dtype kWeights[] = {Dtype::bf16, Dtype::f16, Dtype::f32, Dtype::f64};
  constexpr Dtype kBool[] = {Dtype::b8};
  Tensor lengths = call.tensor(lengths_, "lengths", kIndices);
  Tensor indices = call.tensor(indices_, "indices", kIndices);
  Tensor block_sizes = call.tensor(block_sizes_, "block_sizes", kIndices);
  auto weights = call.optional_tensor(weights_, "weights", kWeights);
  auto batch_sizes =
      call.optional_tensor(batch_size_per_feature, "batch_size_per_feature", kIndices);
  auto block_counts = call.optional_tensor(total_num_blocks, "total_num_blocks", kIndices);
  auto keeps = call.optional_tensor(keep_per_feature, "keep_orig_idx_per_feature", kBool);
  call.require_positive(my_size, "my_size");
  require_reach(call, indices);

  BucketizeProblem p{};
  p.bags = lengths.count(), p.index_count = indices.count();
  p.features = block_sizes.count(), p.buckets = my_size;
  if (p.bags > INT64_MAX / 8 / my_size) call.fail("my_size is too large for " + lengths.label());
  if (!batch_sizes && (p.features ? p.bags % p.features : p.bags)) {
    call.fail_shape(lengths, "must hold one batch for each of the " + std::to_string(p.features) +
                                 " features in block_sizes");
  }
  if (p.bags == 0 && p.index_count)
    call.fail("lengths is empty, but " + indices.label() + " is not");
  if (p.bags && !p.features) call.fail("block_sizes is empty, but " + lengths.label() + " is not");
  if (weights) require_count(call, *weights, indices, p.index_count, "index");
  for (const auto* each : {&batch_sizes, &block_counts, &keeps}) {
    if (*each) require_count(call, **each, block_sizes, p.features, "feature");
  }
  p.lengths = counts_of(lengths), p.indices = counts_of(indices),
  p.block_sizes = counts_of(block_sizes);
  p.batch_sizes = counts_of(batch_sizes), p.block_counts = counts_of(block_counts);
  p.weights = weights ? weights->flat() : nullptr;
  p.weight_bytes = weights ? size_of(weights->dtype()) : 0;
  p.keeps_indices = keeps ? keeps->flat() : nullptr, p.keeps_all_indices = keep_orig_idx;

  std::vector<Tensor> start_tensors;
  std::vector<BlockStarts> starts;
  for (size_t i = 0; !block_bucketize_pos.is_none() && i < nb::len(block_bucketize_pos); ++i) {
    Tensor& tensor = start_tensors.emplace_back(
        call.tensor(block_bucketize_pos[i], call.item_name("block_bucketize_pos", i), kIndices));
    if (tensor.count() == 0) call.fail_shape(tensor, "must hold where each block starts");
    if (size_of(tensor.dtype()) > size_of(indices.dtype())) {
      call.fail(tensor.name() + std::string(" is int64, but must be int32 as indices is"));
    }
    starts.push_back({counts_of(tensor), tensor.count()});
    call.check_counts(tensor, each_value(call, [](const Counts& values, int64_t at) {
                        return (at ? values[at] < values[at - 1] : values[0] != 0)
                                   ? "the starts must rise from 0"
                                   : nullptr;
                      }));
  }
  if (!starts.empty() && int64_t(starts.size()) != p.features) {
    call.fail("block_bucketize_pos has " + std::to_string(starts.size()) + " tensors, but " +
              block_sizes.label() + " needs one per feature");
  }
  p.block_starts = starts.empty() ? nullptr : starts.data();

  call.check_counts(lengths, adding_up_to(call, p.index_count, indices));
  call.check_counts(block_sizes, each_value(call, [](const Counts& values, int64_t i) {
                      return values[i] < 0 ? "must not be negative" : nullptr;
                    }));
  if (batch_sizes) call.check_counts(*batch_sizes, adding_up_to(call, p.bags, lengths));
  if (block_counts) {
    const int64_t unit = starts.empty() ? my_size : 1;
    call.check_counts(*block_counts, each_value(call, [unit](const Counts& values, int64_t i) {
      return values[i] < 1      ? "must be positive"
             : values[i] % unit ? "my_size must divide it"
                                : nullptr;
    }));
  }

  const auto result = [&](bool wanted, const Shape& shape, Dtype dtype, uint8_t*& data) {
    if (!wanted) return nb::object(nb::none());
    const Tensor tensor = indices.new_empty(shape, dtype, "output");
    data = tensor.data();
    return tensor.object();
  };
  const auto like_indices = [&](bool wanted, Integers& view) {
    return result(wanted, indices.shape(), view.dtype = indices.dtype(), view.data);
  };
  const nb::tuple results = nb::make_tuple(
      result(true, {p.bags * my_size}, p.new_lengths.dtype = lengths.dtype(), p.new_lengths.data),
      like_indices(true, p.new_indices),
      weights ? result(true, weights->shape(), weights->dtype(), p.new_weights) : nb::none(),
      like_indices(bucketize_pos, p.new_positions), like_indices(sequence, p.permute),
      like_indices(wants_mapping, p.mapping));
  if (p.bags) call.launch(&Backend::bucketize, p);
  return results;
}

nb::object populate_bucketized_permute(handle lengths_, handle new_lengths_, handle mapping_) {
  Call call("populate_bucketized_permute");
  Tensor lengths = call.tensor(lengths_, "lengths", kIndices);
  Tensor new_lengths = call.tensor(new_lengths_, "bucketized_lengths", kIndices);
  Tensor mapping = call.tensor(mapping_, "bucket_mapping", kIndices);
  require_reach(call, mapping);
  const int64_t bags = lengths.count(), count = mapping.count();
  if (bags ? new_lengths.count() % bags || !new_lengths.count() : new_lengths.count()) {
    call.fail_shape(new_lengths,
                    "must hold the " + std::to_string(bags) + " lengths once for each bucket");
  }
  if (bags == 0 && count) call.fail("lengths is empty, but " + mapping.label() + " is not");
  const Tensor permute = mapping.new_empty(mapping.shape(), mapping.dtype(), "output");
  if (bags == 0) return permute.object();
  const PermuteProblem p{bags,
                         count,
                         new_lengths.count() / bags,
                         counts_of(lengths),
                         counts_of(new_lengths),
                         counts_of(mapping),
                         {permute.data(), permute.dtype()}};
  call.check_if_flagged(mapping, [&](const Tensor& buckets) {
    Tensor sizes = lengths.on_host(), new_sizes = new_lengths.on_host();
    adding_up_to(call, count, mapping)(sizes);
    each_value(call, [&](const Counts& values, int64_t i) {
      return uint64_t(values[i]) < uint64_t(p.buckets) ? nullptr
                                                       : "bucketized_lengths has no such bucket";
    })(buckets);
    std::vector<int64_t> counted(new_sizes.count());
    const Counts bucket_of{buckets.data(), buckets.dtype()}, size_of_bag = counts_of(sizes);
    for (int64_t bag = 0, at = 0; bag < bags; ++bag) {
      for (int64_t left = size_of_bag[bag]; left; --left) ++counted[bucket_of[at++] * bags + bag];
    }
    each_value(call, [&](const Counts& values, int64_t i) {
      return values[i] == counted[i] ? nullptr : "bucket_mapping sends another number there";
    })(new_sizes);
  });
  call.launch(&Backend::bucketized_permute, p);
  return permute.object();
}

}  // namespace

// max_B only sizes upstream's GPU launch.
#define GENAI_OPS_BUCKETIZE                                                                \
  required("lengths"), required("indices"), nb::arg("bucketize_pos"), nb::arg("sequence"), \
      required("block_sizes"), nb::arg("my_size"), optional("weights"),                    \
      optional("batch_size_per_feature"), nb::arg("max_B") = -1, optional("block_bucketize_pos")
#define GENAI_OPS_BUCKETIZE_REST                                  \
  nb::arg("keep_orig_idx") = false, optional("total_num_blocks"), \
  optional("keep_orig_idx_per_feature")

void bind_bucketize(nb::module_& module) {
  static constexpr const char* kPlain = "block_bucketize_sparse_features";
  static constexpr const char* kInference = "block_bucketize_sparse_features_inference";
  module.def(
      kPlain,
      [](handle lengths, handle indices, bool positions, bool sequence, handle sizes,
         int64_t buckets, handle weights, handle batches, int64_t, handle starts, bool keep,
         handle blocks, handle keeps) {
        const nb::tuple all =
            bucketize(kPlain, lengths, indices, positions, sequence, sizes, buckets, weights,
                      batches, starts, false, keep, blocks, keeps);
        return nb::make_tuple(all[0], all[1], all[2], all[3], all[4]);
      },
      GENAI_OPS_BUCKETIZE, GENAI_OPS_BUCKETIZE_REST);
  module.def(
      kInference,
      [](handle lengths, handle indices, bool positions, bool sequence, handle sizes,
         int64_t buckets, handle weights, handle batches, int64_t, handle starts, bool mapping,
         bool keep, handle blocks, handle keeps) {
        return bucketize(kInference, lengths, indices, positions, sequence, sizes, buckets, weights,
                         batches, starts, mapping, keep, blocks, keeps);
      },
      GENAI_OPS_BUCKETIZE, nb::arg("return_bucket_mapping") = false, GENAI_OPS_BUCKETIZE_REST);
  module.def("populate_bucketized_permute", populate_bucketized_permute, required("lengths"),
             required("bucketized_lengths"), required("bucket_mapping"));
}

}  // namespace genai_ops
