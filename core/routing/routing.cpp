#include "core/routing/routing.h"

#include <algorithm>

namespace genai_ops {

void require_few_rows(const Call& call, const Tensor& tensor, int64_t rows) {
  if (rows > INT32_MAX) call.fail_shape(tensor, "the op takes at most 2^31 - 1 rows");
}

ExpertRange expert_range(const Call& call, std::optional<int64_t> start, std::optional<int64_t> end,
                         const std::string& prefix, const Tensor& scored) {
  const int64_t experts = scored.size(-1), first = start.value_or(0), last = end.value_or(experts);
  const auto require_from = [&](int64_t least, int64_t value, const char* suffix) {
    if (value >= least && value <= experts) return;
    call.fail(prefix + suffix + " is " + std::to_string(value) + ", but must be from " +
              std::to_string(least) + " to " + std::to_string(experts) + ", the experts of " +
              scored.label());
  };
  require_from(0, first, "start");
  require_from(first, last, "end");
  return {first, last - first};
}

RowsInUse RowsInUse::up_to(Call& call, Handle valid_token_count, const Tensor& limiting) {
  RowsInUse in_use{call.optional_tensor(valid_token_count, "valid_token_count", kIndices)};
  if (!in_use.tensor) return in_use;
  call.require_one_value(*in_use.tensor);
  in_use.counts = limited_counts(call, *in_use.tensor, limiting, limiting.size(0));
  return in_use;
}

Counts checked_indices(Call& call, Tensor& indices, const RowsInUse& in_use, const Tensor& indexed,
                       int64_t dim) {
  const Counts view{indices.flat(), indices.dtype()};
  call.check_counts(indices, [&call, counted = in_use.tensor, indexed, dim](const Tensor& on_host) {
    int64_t used = counted ? 0 : on_host.count();
    if (counted) {
      const Tensor counts = counted->on_host();
      for (int64_t i = 0; i < counts.count(); ++i) {
        used += Counts{counts.data(), counts.dtype()}.clamped(i, 0, on_host.count() - used);
      }
    }
    const Counts values{on_host.data(), on_host.dtype()};
    for (int64_t i = 0, size = indexed.size(dim); i < used; ++i) {
      if (values[i] >= 0 && values[i] < size) continue;
      call.fail(on_host.name() + ("[" + std::to_string(i)) + "] is " + std::to_string(values[i]) +
                ", but " + indexed.label() +
                (size ? " allows 0 to " + std::to_string(size - 1) : " is empty"));
    }
  });
  return view;
}

void scatter_add_into(Call& call, const Tensor& y, ScatterAddProblem problem,
                      const std::vector<Tensor>& inputs) {
  require_writable(call, y);
  require_few_rows(call, y, y.rows());
  const auto overlaps = [&](const Tensor& input) { return y.may_overlap(input); };
  const bool in_place = y.as_matrix() && std::ranges::none_of(inputs, overlaps);
  Tensor sums = in_place ? y : y.new_empty(y.shape(), y.dtype(), y.name());
  if (!in_place) call.caller().copy(sums, y);
  problem.y = sums.matrix(), problem.y_rows = y.rows();
  problem.columns = y.size(-1), problem.dtype = y.dtype();
  call.launch(&Backend::scatter_add, problem);
  if (!in_place) call.caller().copy(y, sums);
  call.caller().mark_written(y);
}

}  // namespace genai_ops
