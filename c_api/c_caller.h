// Serves the core with a C program's memory, stream and workspace, for one call.
#pragma once

#include <forward_list>

#include "c_api/arena.h"
#include "c_api/context.h"
#include "c_api/view.h"
#include "core/call.h"

namespace genai_ops::c_api {

class CCaller final : public Caller {
 public:
  CCaller(const genai_ops_context& context, const genai_ops_launch& launch, bool only_measures);
  CCaller(const CCaller&) = delete;

  const genai_ops_context& context() const { return context_; }
  const Route& route() const { return route_; }
  bool only_measures() const { return route_.launch.explainer; }
  const Arena& workspace() const { return workspace_; }
  // For memory that outlives the call.
  Arena arena(void* buffer, size_t bytes) const;

  Handle argument(const genai_ops_tensor* given, const char* name);
  Handle optional(const genai_ops_tensor* given, const char* name) {
    return given ? argument(given, name) : Handle{};
  }
  // These two come after all the arguments. What is written must share no memory with the others.
  void require_apart(const Arena& arena, const char* name) const;
  void require_apart(const Tensor& written) const;

  // The core's next new tensors are these, in order, and not parts of the workspace.
  void give_results(std::vector<Tensor> results);
  // Fills those that the core could not write in place. In debug mode, it then waits.
  void finish();

  // A tensor for the core's own use.
  Tensor scratch(const Shape& shape, Dtype dtype, const char* name);
  void copy(const Tensor& to, const Tensor& from) override;

  Tensor tensor(Handle handle, const char* name) override;
  Tensor tensor(View view) { return tensor(made_.emplace_front(std::move(view)).handle(), ""); }
  Route route(const Tensor&) override { return route_; }
  Tensor new_empty(const Tensor& like, const Shape& shape, Dtype dtype, const char* name) override;
  Tensor contiguous(const Tensor& t) override { return converted(t, t.dtype()); }
  Tensor converted(const Tensor& t, Dtype dtype) override;
  Tensor reshaped(const Tensor& t, const Shape& shape) override;
  Tensor on_host(const Tensor& t) override;
  void warn(const std::string& message) override;
  std::string dtype_name(Dtype dtype) override;
  std::string dtype_name(const Tensor& t) override { return dtype_name(t.dtype()); }

  // C has no way to tell these, or no need to.
  bool share_a_device(const Tensor&, const Tensor&) override { return true; }
  std::string device_name(const Tensor&) override { return "the context's device"; }
  int64_t storage_bytes(const Tensor&) override { return INT64_MAX; }
  bool needs_gradient(const Tensor&) override { return false; }
  void mark_written(const Tensor&) override {}
  void unlock() override {}
  void lock() override {}

 private:
  // No function of the C interface reaches these.
  [[noreturn]] static void unreached() { throw std::logic_error("this needs a framework"); }
  bool read(Handle, int64_t&) override { unreached(); }
  bool read(Handle, double&) override { unreached(); }
  bool read(Handle, bool&) override { unreached(); }
  bool read(Handle, std::string_view&) override { unreached(); }
  bool read(Handle, Dtype&) override { unreached(); }
  bool read(Handle, List&) override { unreached(); }
  std::string text(Handle) override { unreached(); }
  Tensor transposed(const Tensor&, const char*) override { unreached(); }
  Tensor padded(const Tensor&, int64_t) override { unreached(); }
  Handle moved(const Tensor&, Handle) override { unreached(); }
  void fill_randomly(const Tensor&) override { unreached(); }

  const genai_ops_context& context_;
  Explainer explainer_{};
  Route route_;
  Arena workspace_, on_host_{Arena::Source::heap, nullptr, 0};
  std::forward_list<View> arguments_, made_;
  uintptr_t stand_ins_ = 0;
  std::vector<Tensor> results_;                       // The next is the last.
  std::vector<std::pair<Tensor, Tensor>> to_finish_;  // A result, and where the core wrote it.
};

// Runs `body` as one of the C interface's functions, or with `workspace_needed` measures it.
genai_ops_status run(const char* function, const genai_ops_context* context,
                     const genai_ops_launch* launch,
                     const std::function<void(CCaller&, Call&)>& body);

}  // namespace genai_ops::c_api
