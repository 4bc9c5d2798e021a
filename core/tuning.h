// The choices that `genai-ops tune` has made, and the names of the problems that they are for.
// Users' caches hold these names, so a change to one needs a new version of the cache.
#pragma once

#include <string>
#include <unordered_map>

#include "core/backend.h"

namespace genai_ops {

// Python holds it, and only a thread with the GIL touches what it adds.
struct OpenBackend : Backend {
  std::unordered_map<std::string, std::string> tuned;
  bool notes_problems = false;
  mutable std::string last_problem;
};

// The first word says which choices apply. No name holds the thread count, which must change no
// bit.
std::string name_of(const GemmProblem& problem);
std::string name_of(const QuantizeProblem& problem);
std::string name_of(const DequantizeProblem& problem);
std::string name_of(const SiluMulProblem& problem);
std::string name_of(const TbeProblem& problem);
inline std::string name_of(const BucketizeProblem&) { return ""; }
inline std::string name_of(const PermuteProblem&) { return ""; }

}  // namespace genai_ops
