// A kernel's PTX, decoded for the simulator to run a warp at a time.
#pragma once

#include <cstdint>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

namespace genai_ops::sim::ptx {

// Says what a kernel did wrong, or what in it has no model.
struct Failure : std::runtime_error {
  using runtime_error::runtime_error;
};

inline constexpr int kLanes = 32;
using Mask = uint32_t;  // A bit for each lane.

struct Warp;
struct Instruction;

// Carries an instruction out for some lanes. It returns false if they have to wait, and is then
// called again.
using Model = bool (*)(Warp&, const Instruction&, Mask);

// Numbers, addresses of variables and special registers have registers too.
struct Operand {
  uint32_t index;
  int32_t offset;  // Of an address.
};

enum class Flow : uint8_t { next, branch, exit };

struct Instruction {
  Model model = nullptr;
  std::vector<Operand> operands;  // In the text's order, without its braces and brackets.
  uint32_t guard = 0;             // A predicate's register, if not 0.
  bool is_guard_negated = false;
  Flow flow = Flow::next;
  uint32_t target = 0;  // Of a branch.
  // The lanes that must be here together: all, those of the last operand's mask, or any.
  enum class Needs : uint8_t { any, all, members } needs = Needs::any;
  bool may_touch_sums = false;  // Of a product that is in flight.
  int32_t mode = 0;             // The model's own.
  std::string_view text;
};

struct Parameter {
  uint32_t offset, bytes;
};

struct Program {
  struct Constant {
    uint32_t index;
    uint64_t value;
  };
  struct Special {
    uint32_t index;
    uint32_t (*of_lane)(const Warp&, int lane);
  };

  std::vector<Instruction> code;
  uint32_t registers = 1;
  std::vector<Constant> constants;
  std::vector<Special> specials;
  std::vector<Parameter> parameters;
  uint32_t parameter_bytes = 0, most_threads = 1024;
  uint32_t static_shared_bytes = 0, dynamic_shared_start = 0;
};

// A kernel's text, for one architecture.
struct Source {
  std::string_view unit, name;
  int32_t capability;
  bool is_specific;  // As code for sm_90a is, which later GPUs cannot run.
  std::string_view globals, text;
};

// Every kernel that the build has put into this library.
const std::vector<Source>& sources();

// Throws a Failure at anything that has no model.
Program decode(const Source& source);

}  // namespace genai_ops::sim::ptx
