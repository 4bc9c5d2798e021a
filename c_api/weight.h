#pragma once

#include "c_api/c_caller.h"
#include "core/formats.h"
#include "core/moe/projection.h"

struct genai_ops_weight {
  genai_ops_weight(const genai_ops_context& context, genai_ops::c_api::Arena arena)
      : storage(std::move(arena)),
        backend(context.backend.gemm),
        target(context.backend.target),
        device(context.device) {}

  // As the core's ops take them.
  genai_ops::List handles() const;
  const char* recipe() const { return format ? format->name : "bf16"; }

  genai_ops::c_api::Arena storage;
  // It is laid out for this back end, and lies on this device.
  genai_ops::Entry<genai_ops::GemmProblem> backend;
  const void* target;
  int32_t device;

  const genai_ops::Format* format = nullptr;  // Null for bf16.
  const genai_ops::WeightLayout* layout = &genai_ops::kPlain;
  int64_t n = 0, k = 0;
  bool is_stacked = false, in_int8 = false;
  std::optional<genai_ops::c_api::View> parts[genai_ops::kProjectionParts];
  genai_ops::Projection projection{};
};

namespace genai_ops::c_api {

// `others` lists any further names that the caller takes, for the error.
const Format& recipe_named(const char* recipe, const char* others = "");

// The element types of a format's codes and scales in C.
constexpr Dtype stored(Dtype dtype) { return dtype < Dtype::e8m0 ? dtype : Dtype::u8; }

// Comes after the call's tensors, none of which may lie in the weight's storage.
const genai_ops_weight& usable_weight(const CCaller& caller, const genai_ops_weight* weight,
                                      const std::string& name);

}  // namespace genai_ops::c_api
