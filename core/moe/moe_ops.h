#pragma once

#include "core/call.h"

namespace genai_ops {

inline constexpr double kSwigluAlpha = 1.702, kSwigluLimit = 7;  // As gpt-oss has them.

// With no `gate`, `up` has `inner` rows and no gate, or twice as many with the gate's first.
Tensor fused_moe(Call& call, Handle x, Handle indices, Handle weights, Handle mask, List gate,
                 List up, List down, int64_t in_features, int64_t up_rows, int64_t inner,
                 int64_t out_features, std::string_view up_recipe, std::string_view up_layout,
                 bool up_in_int8, std::string_view down_recipe, std::string_view down_layout,
                 bool down_in_int8, std::string_view activation, double alpha,
                 std::optional<double> limit, bool weights_first, bool has_idle_index,
                 std::string_view caller);

}  // namespace genai_ops
