// The routing ops that gather rows.
#include "core/quantize/quantize.h"
#include "core/routing/routing.h"

namespace genai_ops {
namespace {

// For rows that are only copied.
constexpr Dtype kMovable[] = {Dtype::bf16,     Dtype::f16,  Dtype::f32,      Dtype::e4m3fn,
                              Dtype::e4m3fnuz, Dtype::e5m2, Dtype::e5m2fnuz, Dtype::i8,
                              Dtype::u8,       Dtype::i32,  Dtype::i64};

// `x` is 2-D.
Tensor run_gather(Call& call, GatherProblem problem, Tensor& x, int64_t rows, Dtype y_dtype) {
  Tensor y = x.new_empty({rows, x.size(1)}, y_dtype, "output");
  problem.rows = rows, problem.x_rows = x.size(0), problem.columns = x.size(1);
  problem.x_dtype = x.dtype(), problem.y_dtype = y_dtype;
  problem.x = x.matrix(), problem.y = y.matrix();
  call.launch(&Backend::gather, problem);
  return y;
}

Tensor gather_along_first_dim(Call& call, Handle data, Handle index) {
  Tensor x = call.tensor(data, "Data", kMovable), indices = call.tensor(index, "Index", kIndices);
  call.require_dims(x, 1, INT64_MAX, "[M, ...]");
  call.require_dims(indices, 1, 1, "[N]");
  require_few_rows(call, indices, indices.count());
  GatherProblem problem{};
  problem.indices = checked_indices(call, indices, {}, x, 0);
  if (x.dims() == 2) return run_gather(call, problem, x, indices.count(), x.dtype());
  Shape shape = x.shape();
  x = x.reshaped({x.size(0), x.product(1, x.dims())});
  shape[0] = indices.count();
  return run_gather(call, problem, x, shape[0], x.dtype()).reshaped(shape);
}

template <bool kInFp32>
Tensor gather_and_scale(Call& call, Handle x_object, Handle token_indices, Handle expert_indices,
                        Handle scores_object, Handle valid_token_count) {
  Tensor x = call.tensor(x_object, "x", kFloats),
         tokens = call.tensor(token_indices, "token_indices", kIndices),
         experts = call.tensor(expert_indices, "expert_indices", kIndices),
         scores = call.tensor(scores_object, "scores", kFloats);
  call.require_dims(x, 2, 2, "[T, D]");
  call.require_dims(tokens, 1, 1, "[N]");
  require_few_rows(call, tokens, tokens.count());
  if (experts.shape() != tokens.shape()) {
    call.fail_shape(experts, "token_indices has " + to_text(tokens.shape()));
  }
  if (scores.dims() != 2 || scores.size(0) != x.size(0)) {
    call.fail_shape(scores, x.label() + " needs [" + std::to_string(x.size(0)) + ", E]");
  }
  const RowsInUse valid = RowsInUse::up_to(call, valid_token_count, tokens);
  GatherProblem problem{};
  problem.valid_rows = valid.counts;
  problem.indices = checked_indices(call, tokens, valid, x, 0);
  problem.expert_indices = checked_indices(call, experts, valid, scores, 1);
  problem.is_scaled = true;
  problem.scores = {scores.matrix(), scores.dtype(), scores.size(1)};
  return run_gather(call, problem, x, tokens.count(), kInFp32 ? Dtype::f32 : x.dtype());
}

Results gather_and_quantize(Call& call, Handle x, Handle token_indices, Handle expert_indices,
                            Handle scores, Handle scale_ub, Handle valid_token_count) {
  const Tensor rows =
      gather_and_scale<true>(call, x, token_indices, expert_indices, scores, valid_token_count);
  Quantize quantize(call, rows, Granularity::row, kMultiplyingRule);
  quantize.cap(scale_ub);
  return quantize.run(rows.shape(), rows.leading_shape()).tuple();
}

// Each `together` counts share `most` rows of `x`.
Counts rank_counts(Call& call, Tensor& counts, const Tensor& x, int64_t together, int64_t most) {
  const Counts view{counts.flat(), counts.dtype()};
  call.check_counts(counts, [=, &call](const Tensor& on_host) {
    const Counts values{on_host.data(), on_host.dtype()};
    for (int64_t i = 0, left = 0; i < on_host.count(); left -= values[i++]) {
      if (i % together == 0) left = most;
      if (values[i] >= 0 && values[i] <= left) continue;
      call.fail(on_host.name() + to_text(Shape{i / on_host.size(1), i % on_host.size(1)}) + " is " +
                std::to_string(values[i]) + ", but " +
                (values[i] < 0 ? "must not be negative"
                               : x.label() + " has only " + std::to_string(left) + " rows left" +
                                     (together < on_host.count() ? " for that rank" : "")));
    }
  });
  return view;
}

template <bool kToExperts>
Results regroup(Call& call, Handle tokens, Handle token_counts, std::optional<int64_t> start,
                std::optional<int64_t> end, bool is_padded) {
  Tensor x = call.tensor(tokens, "tokens", kMovable),
         counts = call.tensor(token_counts, "token_counts", kIndices);
  call.require_dims(x, 2, 2, "[T, D]");
  if (counts.dims() != 2 || counts.size(0) == 0) {
    call.fail_shape(counts, "must be [EP, E], with at least one rank");
  }
  const int64_t rows = x.size(0), ranks = counts.size(0), experts = counts.size(1);
  require_few_rows(call, x, rows);
  if (is_padded && rows % ranks) {
    call.fail_shape(x, "is_padded needs an equal share of rows for each of the " +
                           std::to_string(ranks) + " ranks of " + counts.label());
  }
  GatherProblem problem{};
  const ExpertRange range = expert_range(call, start, end, "expert_", counts);
  const Counts view = is_padded ? rank_counts(call, counts, x, experts, rows / ranks)
                                : rank_counts(call, counts, x, counts.count(), rows);
  problem.regrouping = {ranks, experts, view, range, is_padded, kToExperts, {}};
  if (!kToExperts) return run_gather(call, problem, x, rows, x.dtype());
  const Tensor totals = counts.new_empty({range.count + 1}, counts.dtype(), "token_counts");
  problem.regrouping.totals = {totals.data(), totals.dtype()};
  return {Results::Form::tuple,
          {run_gather(call, problem, x, rows, x.dtype()).handle(), totals.handle()}};
}

// Rows with no source are zeros whatever `init_with_zeros` says.
Results split_shuffling(Call& call, Handle tokens, Handle token_counts,
                        std::optional<int64_t> start, std::optional<int64_t> end, bool is_padded,
                        bool /*init_with_zeros*/) {
  return regroup<false>(call, tokens, token_counts, start, end, is_padded);
}

}  // namespace

Ops gather_ops() {
  return {{"gather_along_first_dim", gather_along_first_dim},
          {"gather_scale_dense_tokens", gather_and_scale<false>},
          {"gather_scale_quant_dense_tokens", gather_and_quantize},
          {"combine_shuffling", regroup<true>},
          {"split_shuffling", split_shuffling}};
}

}  // namespace genai_ops
