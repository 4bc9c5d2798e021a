// How an instruction's name, such as add.rn.f32, leads to its model.
#pragma once

#include <algorithm>
#include <functional>
#include <map>
#include <optional>

#include "gpu_sim/ptx/program.h"

namespace genai_ops::sim::ptx {

// The words of a name. A decoder takes those that it has a model for. If any is left, or no model
// was found, the instruction is unknown.
class Form {
 public:
  explicit Form(std::string_view name) {
    for (size_t start = 0, end; start < name.size(); start = end + 1) {
      end = std::min(name.find('.', start), name.size());
      words_.push_back(name.substr(start, end - start));
    }
  }

  bool empty() const { return words_.empty(); }

  bool take(std::string_view word) {
    const auto found = std::ranges::find(words_, word);
    return found != words_.end() && (words_.erase(found), true);
  }
  bool take_all(std::initializer_list<std::string_view> words) {
    return std::ranges::all_of(words, [&](std::string_view word) { return take(word); });
  }
  // Returns its place among `words`, or -1.
  int take_one(std::initializer_list<std::string_view> words) {
    const auto found = std::ranges::find_if(words, [&](auto word) { return take(word); });
    return found == words.end() ? -1 : found - words.begin();
  }
  std::string_view take_first() {
    const std::string_view word = empty() ? "" : words_.front();
    return take(word), word;
  }
  // Types come last.
  std::string_view take_last() {
    if (empty()) return "";
    const std::string_view word = words_.back();
    return words_.pop_back(), word;
  }

 private:
  std::vector<std::string_view> words_;
};

// By a name's first word. Each may also set the instruction's other fields.
using Decoders = std::multimap<std::string_view, std::function<Model(Form&, Instruction&)>>;

// A file each. Where several have a first word, the one that knows the rest counts.
Decoders arithmetic_decoders();
Decoders conversion_decoders();
Decoders memory_decoders();
Decoders barrier_decoders();
Decoders copy_decoders();
Decoders product_decoders();

// Null if there is none of that name, such as %tid.x.
decltype(Program::Special::of_lane) special_register(std::string_view name);

// Calls `with` for the C++ type of a PTX one, if it is of the right kind.
template <class With>
Model with_integer(std::string_view type, const With& with) {
  if (type == "s8") return with(int8_t{});
  if (type == "s16") return with(int16_t{});
  if (type == "s32") return with(int32_t{});
  if (type == "s64") return with(int64_t{});
  if (type == "u8" || type == "b8") return with(uint8_t{});
  if (type == "u16" || type == "b16") return with(uint16_t{});
  if (type == "u32" || type == "b32") return with(uint32_t{});
  if (type == "u64" || type == "b64") return with(uint64_t{});
  return nullptr;
}

// For what only moves a value.
template <class With>
Model with_bits(std::string_view type, const With& with) {
  return with_integer(type == "f32" ? "b32" : type, with);
}

}  // namespace genai_ops::sim::ptx
