// Makes a model of a function of one lane's values.
#pragma once

#include <utility>

#include "gpu_sim/ptx/machine.h"

namespace genai_ops::sim::ptx {

template <class T>
T lane_of(const uint64_t* lanes, int lane) {
  if constexpr (std::is_same_v<T, bool>) {
    return *lanes >> lane & 1;
  } else {
    return from_bits<T>(lanes[lane]);
  }
}

template <class Function, class Result, class... Inputs, size_t... kIndices>
bool apply(Warp& warp, const Instruction& instruction, Mask mask,
           std::index_sequence<kIndices...>) {
  const uint64_t* const inputs[] = {warp[instruction.operands[kIndices + 1]]...};
  const auto result = [&](int lane) {
    return Function{}(lane_of<Inputs>(inputs[kIndices], lane)...);
  };
  if constexpr (std::is_same_v<Result, bool>) {
    Mask values = 0;
    for_lanes(mask, [&](int lane) { values |= Mask{result(lane)} << lane; });
    warp.set_predicate(instruction.operands[0], mask, values);
  } else {
    uint64_t* const output = warp[instruction.operands[0]];
    for_lanes(mask, [&](int lane) { output[lane] = to_bits(result(lane)); });
  }
  return true;
}

template <class Function, class Result, class... Inputs>
Model lanewise(const Instruction& instruction, Result (Function::*)(Inputs...) const) {
  if (instruction.operands.size() != 1 + sizeof...(Inputs)) return nullptr;
  return [](Warp& warp, const Instruction& own, Mask mask) {
    return apply<Function, Result, Inputs...>(warp, own, mask,
                                              std::index_sequence_for<Inputs...>{});
  };
}

// The first operand gets the result of a lambda on the others. A bool is a predicate.
template <class Function>
Model lanewise(const Instruction& instruction, Function) {
  return lanewise(instruction, &Function::operator());
}

}  // namespace genai_ops::sim::ptx
