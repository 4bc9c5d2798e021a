// Chooses an instruction set at run time.
#pragma once

#include <string_view>

#include "cpu_ops/kernels.h"

namespace genai_ops::cpu {

struct InstructionSet {
  const char* name;
  const Kernels* kernels;  // Null if this build lacks them.
  bool (*usable)();
};

// The best usable set up to `limit` ("" for any). Throws std::invalid_argument on an unknown name.
const InstructionSet& best_instruction_set(std::string_view limit);

}  // namespace genai_ops::cpu
