// One call of an op: it reads and checks the arguments, then launches a problem on a back end.
#pragma once

#include <forward_list>
#include <functional>
#include <optional>
#include <span>
#include <string>

#include "core/route.h"

namespace genai_ops {

using Dtypes = std::span<const Dtype>;

inline constexpr Dtype kFp8[] = {Dtype::e4m3fn, Dtype::e4m3fnuz, Dtype::e5m2, Dtype::e5m2fnuz};
inline constexpr Dtype kFloats[] = {Dtype::bf16, Dtype::f16, Dtype::f32};
inline constexpr Dtype kBf16[] = {Dtype::bf16};
inline constexpr Dtype kHalves[] = {Dtype::bf16, Dtype::f16};
inline constexpr Dtype kInt8[] = {Dtype::i8};
inline constexpr Dtype kBytes[] = {Dtype::u8};
inline constexpr Dtype kF32[] = {Dtype::f32};
inline constexpr Dtype kIndices[] = {Dtype::i32, Dtype::i64};

class Call {
 public:
  explicit Call(const char* op) : op_(op) {}

  // The first tensor decides the device, and the others must be on it.
  // `dtype_hint` ends the message about a wrong dtype.
  Tensor tensor(nb::handle object, const char* name, Dtypes allowed, const char* dtype_hint = "");
  std::optional<Tensor> optional_tensor(nb::handle object, const char* name, Dtypes allowed);
  Dtype dtype(nb::handle torch_dtype, const char* name, Dtypes allowed) const;

  // `form` shows what is wanted, such as "[N, K]".
  void require_dims(const Tensor& tensor, int64_t fewest, int64_t most, const char* form) const;
  void require_rows(const Tensor& tensor) const;
  void require_one_value(const Tensor& tensor) const;
  void require_positive(int64_t value, const char* name) const;

  // "XQ[2]", for an item of a list. The text lasts as long as the call.
  const char* item_name(const char* list, size_t index);

  [[noreturn]] void fail(const std::string& message) const;
  // "x_scale has shape [3, 2], but " and then `wanted`.
  [[noreturn]] void fail_shape(const Tensor& tensor, const std::string& wanted) const;
  void warn(const std::string& message) const;

  // Both need the first tensor to have been read.
  Dtype default_fp8() const { return route().fp8; }
  const Backend& backend() const { return *route().backend; }

  // `check` takes contiguous counts on the host, and fails if they are bad. A GPU's cannot be read
  // without waiting, so they are checked only in debug mode, after a kernel has had to clamp them.
  using CountsCheck = std::function<void(const Tensor&)>;
  void check_counts(const Tensor& counts, CountsCheck check) const;
  // For a check that would cost as much as the op. The CPU's kernel flags bad counts too.
  void check_if_flagged(const Tensor& counts, CountsCheck check) const;
  // Whether the host may wait for the device, which it may not while a graph is being captured.
  bool can_wait() const { return route().can_wait; }

  template <class Problem>
  void launch(Entry<Problem> Backend::* entry, const Problem& problem) const {
    finish_launch(route().launch(entry, problem));
  }

 private:
  [[noreturn]] void raise(PyObject* type, const std::string& message) const;
  Tensor read(nb::handle object, const char* name) const;
  Route& route() const;
  void finish_launch(const char* error) const;

  const char* op_;
  nb::handle first_;
  const char* first_name_ = nullptr;
  bool on_cpu_ = false;
  std::forward_list<std::string> item_names_;
  mutable std::optional<Route> route_;
  mutable std::forward_list<std::pair<Tensor, CountsCheck>> late_checks_;
};

}  // namespace genai_ops
