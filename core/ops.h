// The table of ops. An op is a function of a Call and then of its schema's arguments, in order.
#pragma once

#include "core/call.h"

namespace genai_ops {

// Any number of tensors, each of which may be none.
struct Results {
  enum class Form { single, tuple, list };
  Results(Form of_form, List all) : form(of_form), tensors(std::move(all)) {}
  Results(const Tensor& tensor) : Results(Form::single, {tensor.handle()}) {}
  Results() : Results(Form::single, {Handle{}}) {}

  Form form;
  List tensors;
};

struct Op {
  static constexpr size_t kMostArguments = 32;

  template <class Result, class... Parameters>
  Op(const char* op, Result (*function)(Call&, Parameters...))
      : name(op), arity(sizeof...(Parameters)) {
    static_assert(sizeof...(Parameters) <= kMostArguments);
    run = [=](Caller& caller, const Handle* next) -> std::optional<Results> {
      const auto convert_and_call = [&](auto... values) -> std::optional<Results> {
        if (!(caller.read(*next++, values) && ...)) return std::nullopt;
        Call call(caller, op);
        return function(call, std::move(values)...);
      };
      return convert_and_call(Parameters{}...);
    };
  }

  const char* name;
  size_t arity;
  // Gives nothing if an argument that is no tensor has the wrong type.
  std::function<std::optional<Results>(Caller&, const Handle* arguments)> run;
};

using Ops = std::vector<Op>;

Ops single_gemms(), grouped_gemms(), list_gemms(), int4_gemms(), microscaled_gemms(), linear_ops(),
    microscale_ops(), row_quantizers(), block_quantizers(), whole_quantizers(), pointwise_ops(),
    tbe_ops(), bucketize_ops(), sort_ops(), gather_ops(), scatter_ops(), moe_ops(), decoder_ops();

inline constexpr auto kOpFamilies = {
    single_gemms,  grouped_gemms,  list_gemms,     int4_gemms,       microscaled_gemms,
    linear_ops,    microscale_ops, row_quantizers, block_quantizers, whole_quantizers,
    pointwise_ops, tbe_ops,        bucketize_ops,  sort_ops,         gather_ops,
    scatter_ops,   moe_ops,        decoder_ops};

}  // namespace genai_ops
