#include "core/route.h"

#include <dlfcn.h>

#include <utility>

namespace genai_ops {
namespace {

nb::handle backend_resolver;

}  // namespace

OpenBackend open_backend(const std::string& path, const std::string& limit) {
  void* const library = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  void* const symbol = library ? dlsym(library, "genai_ops_open") : nullptr;
  if (!symbol) throw_python(PyExc_OSError, dlerror());
  OpenBackend backend{};
  const auto open = reinterpret_cast<decltype(&genai_ops_open)>(symbol);
  if (const char* error = open(kBackendAbi, limit.c_str(), &backend)) {
    throw_python(PyExc_ValueError, error);
  }
  return backend;
}

void set_backend_resolver(nb::object resolver) { backend_resolver = resolver.release(); }

nb::object resolve_backend(nb::handle tensor) { return backend_resolver(tensor); }

Route::Route(nb::object resolved, nb::handle tensor)
    : resolved_(std::move(resolved)), tensor_(tensor) {
  const bool is_bare = !PyTuple_Check(resolved_.ptr());
  // In the order of _backends.Route's fields.
  Py_ssize_t field = 0;
  const auto next = [&] { return nb::handle(PyTuple_GetItem(resolved_.ptr(), field++)); };
  backend = nb::cast<const OpenBackend*>(is_bare ? nb::handle(resolved_) : next());
  fp8 = backend->fp8;
  launch_ = {backend->target, torch_thread_count()};
  launch_.clamp_flag = &host_flag_;
  if (is_bare) return;
  if (const nb::handle dtype = next(); !dtype.is_none()) fp8 = dtype_of(dtype);
  launch_.device = nb::cast<int32_t>(next());
  launch_.stream = reinterpret_cast<void*>(nb::cast<uintptr_t>(next()));
  hides_counts = nb::cast<bool>(next());
  can_wait = nb::cast<bool>(next());
  debug = nb::cast<bool>(next()) && can_wait;
  launch_.choice = callers_choice_ = nb::cast<const char*>(next());
  launch_.allocate = allocate;
  launch_.warn = [](void* route, const char* text) {
    std::string& warning = static_cast<Route*>(route)->warning;
    if (warning.find(text) == std::string::npos)
      warning += (warning.empty() ? "" : "; ") + std::string(text);
  };
  launch_.caller = this;
}

void Route::choose_for(std::string problem) {
  const auto found = backend->tuned.find(problem);
  tuned_choice_ = found == backend->tuned.end() ? "" : found->second;
  launch_.choice = *callers_choice_ ? callers_choice_ : tuned_choice_.c_str();
  backend->last_problem = std::move(problem);
}

uint8_t* Route::allocate(void* route, int64_t bytes) {
  Route& self = *static_cast<Route*>(route);
  const nb::gil_scoped_acquire locked;
  try {
    const Tensor like(nb::borrow(self.tensor_), "");
    return self.workspace_.emplace_back(like.new_empty({bytes}, Dtype::i8, "workspace")).data();
  } catch (...) {
    self.allocation_error_ = std::current_exception();  // Such as torch.OutOfMemoryError.
    return nullptr;
  }
}

bool Route::take_clamp_flag() {
  if (!is_gpu()) return std::exchange(host_flag_, 0);
  int32_t was_set = 0;
  const ClampFlagQuery query{&was_set};
  const char* error;
  {
    const nb::gil_scoped_release unlocked;
    error = backend->take_clamp_flag(&launch_, &query);
  }
  if (error) throw_python(PyExc_RuntimeError, error);
  return was_set;
}

}  // namespace genai_ops
