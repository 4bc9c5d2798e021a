// Spells out a problem's groups, which on the CPU needs no wait.
#pragma once

#include <vector>

#include "core/problems.h"

namespace genai_ops::cpu {

// Those that have something to write. Rows that are to be zeros become a group with no depth.
std::vector<GemmGroup> list_groups(const GemmProblem& problem);

}  // namespace genai_ops::cpu
