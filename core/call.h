// One call of an op: it reads and checks the arguments, then launches a problem on a back end.
#pragma once

#include <exception>
#include <forward_list>
#include <functional>
#include <optional>
#include <span>
#include <string>

#include "core/caller.h"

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

// Waits for the device, and clears the flag.
bool take_clamp_flag(Caller& caller, const Route& route);

class Call {
 public:
  Call(Caller& caller, const char* op) : caller_(caller), op_(op) {}
  Call(const Call&) = delete;

  Caller& caller() const { return caller_; }
  // For an op that users know by another name, such as a module's.
  void set_name(const char* op) { op_ = op; }

  // The first tensor decides the device, and the others must be on it.
  // `dtype_hint` ends the message about a wrong dtype.
  Tensor tensor(Handle object, const char* name, Dtypes allowed, const char* dtype_hint = "");
  std::optional<Tensor> optional_tensor(Handle object, const char* name, Dtypes allowed);
  Dtype require_dtype(Dtype dtype, const char* name, Dtypes allowed) const;

  // `form` shows what is wanted, such as "[N, K]".
  void require_dims(const Tensor& tensor, int64_t fewest, int64_t most, const char* form) const;
  void require_rows(const Tensor& tensor) const;
  void require_one_value(const Tensor& tensor) const;
  void require_positive(int64_t value, const char* name) const;

  // The text lasts as long as the call.
  const char* kept_name(std::string name) { return names_.emplace_front(std::move(name)).c_str(); }
  // "XQ[2]", for an item of a list.
  const char* item_name(const char* list, size_t index);

  [[noreturn]] void fail(const std::string& message) const;
  // "x_scale has shape [3, 2], but " and then `wanted`.
  [[noreturn]] void fail_shape(const Tensor& tensor, const std::string& wanted) const;
  void warn(const std::string& message) const;

  // Both need the first tensor to have been read.
  Dtype default_fp8() { return route().fp8; }
  const Backend& backend() { return *route().backend; }

  // `check` takes contiguous counts on the host, and fails if they are bad. A GPU's cannot be read
  // without waiting, so they are checked only in debug mode, after a kernel has had to clamp them.
  using CountsCheck = std::function<void(const Tensor&)>;
  void check_counts(const Tensor& counts, CountsCheck check);
  // For a check that would cost as much as the op. The CPU's kernel flags bad counts too.
  void check_if_flagged(const Tensor& counts, CountsCheck check);
  // Whether the host may wait for the device, which it may not while a graph is being captured.
  bool can_wait() { return route().can_wait; }

  // A kernel that the caller chose goes before a tuned one.
  template <class Problem>
  void launch(Entry<Problem> Backend::* entry, const Problem& problem) {
    const OpenBackend& to = *route().backend;
    Launch launch = route().launch;
    const bool is_tuned = to.notes_problems || !to.tuned.empty();
    const std::string tuned = is_tuned ? tuned_choice(name_of(problem)) : "";
    if (!*launch.choice) launch.choice = tuned.c_str();
    caller_.unlock();
    const char* const error = (to.*entry)(&launch, &problem);
    caller_.lock();
    finish_launch(error);
  }

 private:
  [[noreturn]] void raise(Error::Kind kind, const std::string& message) const;
  template <class Body>
  auto naming_the_op(const Body& body) const -> decltype(body()) {
    try {
      return body();
    } catch (const Error& error) {
      raise(error.kind, error.what());
    }
  }
  Route& route();
  static uint8_t* allocate(void* call, int64_t bytes);
  std::string tuned_choice(std::string problem);
  void finish_launch(const char* error);

  Caller& caller_;
  const char* op_;
  std::optional<Tensor> first_;
  std::forward_list<std::string> names_;
  std::optional<Route> route_;
  std::forward_list<std::pair<Tensor, CountsCheck>> late_checks_;
  int32_t host_flag_ = 0;
  std::string warning_;
  std::exception_ptr allocation_error_;
};

}  // namespace genai_ops
