// What the core needs from the framework that owns a call's tensors. python/binding/ has torch's,
// and c_api/ a C program's.
#pragma once

#include <optional>
#include <stdexcept>
#include <string_view>

#include "core/tensor.h"
#include "core/tuning.h"

namespace genai_ops {

// A call that is refused, or that failed.
struct Error : std::runtime_error {
  enum class Kind { type, value, runtime, library };
  Error(Kind of_kind, const std::string& message) : runtime_error(message), kind(of_kind) {}
  Kind kind;
};

// Where a call goes, and the settings that it runs under.
struct Route {
  const OpenBackend* backend;
  Dtype fp8;  // What the quantizers give by default.
  Launch launch;
  bool hides_counts = false;  // Treat counts as a GPU's, even where they are on the host.
  bool can_wait = true;       // False while a graph is being captured.
  bool debug = false;
};

// One for each call. What it makes lasts until the call ends.
class Caller {
 public:
  // These say whether the argument has the type of `to`.
  virtual bool read(Handle, int64_t& to) = 0;
  virtual bool read(Handle, double& to) = 0;
  virtual bool read(Handle, bool& to) = 0;
  virtual bool read(Handle, std::string_view& to) = 0;
  virtual bool read(Handle, Dtype& to) = 0;
  virtual bool read(Handle, List& to) = 0;
  bool read(Handle argument, Handle& to) { return to = argument, true; }  // The op reads a tensor.
  template <class T>
  bool read(Handle argument, std::optional<T>& to) {
    return !argument || read(argument, to.emplace());
  }
  virtual std::string text(Handle) = 0;

  // These two throw an Error whose message lacks only the op's name.
  virtual Tensor tensor(Handle, const char* name) = 0;
  virtual Route route(const Tensor& first) = 0;

  virtual bool share_a_device(const Tensor&, const Tensor&) = 0;
  virtual std::string device_name(const Tensor&) = 0;
  virtual std::string dtype_name(Dtype) = 0;
  virtual std::string dtype_name(const Tensor&) = 0;  // Its type may be one that no op takes.
  // From its first element to the end of its storage, which a framework such as FSDP may shrink.
  virtual int64_t storage_bytes(const Tensor&) = 0;

  virtual Tensor new_empty(const Tensor& like, const Shape&, Dtype, const char* name) = 0;
  virtual Tensor contiguous(const Tensor&) = 0;
  virtual Tensor reshaped(const Tensor&, const Shape&) = 0;
  virtual Tensor transposed(const Tensor&, const char* name) = 0;  // Its last two dimensions.
  virtual Tensor converted(const Tensor&, Dtype) = 0;
  virtual Tensor padded(const Tensor&, int64_t zeros_after_each_row) = 0;
  virtual Tensor on_host(const Tensor&) = 0;  // Waits for the device.
  virtual Handle moved(const Tensor&, Handle device) = 0;
  virtual void copy(const Tensor& to, const Tensor& from) = 0;  // Unseen by autograd.
  virtual void fill_randomly(const Tensor&) = 0;                // From the framework's generator.

  virtual bool needs_gradient(const Tensor&) = 0;
  virtual void mark_written(const Tensor&) = 0;
  virtual void warn(const std::string& message) = 0;
  // Around a back end's work, so that the caller's other threads can run.
  virtual void unlock() = 0;
  virtual void lock() = 0;

 protected:
  ~Caller() = default;
};

}  // namespace genai_ops
