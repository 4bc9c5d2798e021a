// The routing ops that add rows into a tensor of the caller's.
#include "core/routing/routing.h"

namespace genai_ops {
namespace {

constexpr Dtype kSummable[] = {Dtype::bf16, Dtype::f16, Dtype::f32, Dtype::i32};

// The second of the two tensors of rows.
Tensor rows_like(Call& call, const Tensor& first, Handle second, const char* name) {
  const Dtype dtype = first.dtype();
  const std::string hint = std::string(", as ") + first.name() + " is";
  return call.tensor(second, name, {&dtype, 1}, hint.c_str());
}

// `x` is [N, D], or [EP, N, D].
void scatter_rows(Call& call, const Tensor& y, Tensor& x, Tensor& indices,
                  const RowsInUse& in_use) {
  call.require_dims(y, 2, 2, "[T, D]");
  if (x.size(-1) != y.size(1)) {
    call.fail(x.label() + " and " + y.label() + " differ in their last size, D");
  }
  if (indices.shape() != Shape{x.size(-2)}) {
    call.fail_shape(indices, x.label() + " needs " + to_text(Shape{x.size(-2)}));
  }
  require_few_rows(call, x, x.rows());
  ScatterAddProblem problem{};
  problem.rows = x.size(-2);
  problem.x = x.matrix();
  problem.indices = checked_indices(call, indices, in_use, y, 0);
  std::vector<Tensor> inputs{x, indices};
  if (in_use.tensor) {
    problem.is_counted = true, problem.counts = in_use.counts;
    problem.ranks = x.dims() == 3 ? x.size(0) : 1;
    problem.counts_per_rank = in_use.tensor->count() / problem.ranks;
    inputs.push_back(*in_use.tensor);
  }
  scatter_add_into(call, y, problem, inputs);
}

Results scatter_add_along_first_dim(Call& call, Handle dst, Handle src, Handle index) {
  const Tensor y = call.tensor(dst, "Dst", kSummable);
  Tensor x = rows_like(call, y, src, "Src"), indices = call.tensor(index, "Index", kIndices);
  call.require_dims(x, 2, 2, "[N, D]");
  scatter_rows(call, y, x, indices, {});
  return {};
}

Results scatter_add_dense_tokens(Call& call, Handle out_tokens, Handle in_tokens,
                                 Handle token_indices, Handle valid_token_count) {
  const Tensor y = call.tensor(out_tokens, "out_tokens", kSummable);
  Tensor x = rows_like(call, y, in_tokens, "in_tokens"),
         indices = call.tensor(token_indices, "token_indices", kIndices);
  call.require_dims(x, 2, 2, "[N, D]");
  scatter_rows(call, y, x, indices, RowsInUse::up_to(call, valid_token_count, x));
  return {};
}

Results scatter_add_padded_tokens(Call& call, Handle in_tokens, Handle token_counts,
                                  Handle token_indices, Handle out_tokens) {
  Tensor x = call.tensor(in_tokens, "in_tokens", kSummable),
         counts = call.tensor(token_counts, "token_counts", kIndices),
         indices = call.tensor(token_indices, "token_indices", kIndices);
  const Tensor y = rows_like(call, x, out_tokens, "out_tokens");
  if (x.dims() != 3 || x.size(0) == 0) {
    call.fail_shape(x, "must be [EP, N, D], with at least one rank");
  }
  if (counts.dims() != 1 || counts.count() % x.size(0)) {
    call.fail_shape(counts, x.label() + " needs [E], with E a multiple of its " +
                                std::to_string(x.size(0)) + " ranks");
  }
  const Counts view = group_sizes(call, counts, false, x, x.size(1), "rows");
  scatter_rows(call, y, x, indices, {counts, view});
  return {};
}

}  // namespace

Ops scatter_ops() {
  return {{"scatter_add_along_first_dim", scatter_add_along_first_dim},
          {"scatter_add_dense_tokens", scatter_add_dense_tokens},
          {"scatter_add_padded_tokens", scatter_add_padded_tokens}};
}

}  // namespace genai_ops
