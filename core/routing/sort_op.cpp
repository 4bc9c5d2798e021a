// The op that picks experts and sorts tokens by them.
#include "core/routing/routing.h"

namespace genai_ops {
namespace {

Results index_shuffling(Call& call, Handle routing_scores, std::optional<int64_t> start,
                        std::optional<int64_t> end, Handle valid_token_count, int64_t top_k) {
  Tensor scores = call.tensor(routing_scores, "routing_scores", kFloats);
  call.require_dims(scores, 2, 2, "[T, E]");
  const int64_t tokens = scores.size(0), experts = scores.size(1);
  if (top_k < 1 || top_k > experts) {
    call.fail("top_k is " + std::to_string(top_k) + ", but must be from 1 to " +
              std::to_string(experts) + ", the experts of " + scores.label());
  }
  if (experts > INT32_MAX || tokens > INT32_MAX / top_k) {
    call.fail_shape(scores, "E and T * top_k must be below 2^31");
  }
  const ExpertRange range = expert_range(call, start, end, "expert_index_", scores);
  const RowsInUse valid = RowsInUse::up_to(call, valid_token_count, scores);
  const Tensor counts = scores.new_empty({experts + 2}, Dtype::i32, "token_counts"),
               expert_indices = scores.new_empty({tokens * top_k}, Dtype::i32, "expert_indices"),
               token_indices = scores.new_empty({tokens * top_k}, Dtype::i32, "token_indices");
  const auto array = [](const Tensor& made) { return reinterpret_cast<int32_t*>(made.data()); };
  call.launch(&Backend::top_k_sort,
              TopKSortProblem{.tokens = tokens,
                              .top_k = top_k,
                              .scores = {scores.matrix(), scores.dtype(), experts},
                              .range = range,
                              .valid_tokens = valid.counts,
                              .counts = array(counts),
                              .expert_indices = array(expert_indices),
                              .token_indices = array(token_indices)});
  return {Results::Form::tuple, {counts.handle(), expert_indices.handle(), token_indices.handle()}};
}

}  // namespace

Ops sort_ops() { return {{"index_shuffling", index_shuffling}}; }

}  // namespace genai_ops
