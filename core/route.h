// Where a call goes: its back end, and on a GPU the device, the stream and the memory that it
// takes.
#pragma once

#include <exception>
#include <vector>

#include "core/tensor.h"
#include "core/tuning.h"

namespace genai_ops {

// Loads a back end's library, for good. Throws OSError, or ValueError if it refuses `limit`.
OpenBackend open_backend(const std::string& path, const std::string& limit);

// `resolver(tensor)` gives the Backend or the _backends.Route for a tensor's device, or a string
// that says why there is none.
void set_backend_resolver(nb::object resolver);
nb::object resolve_backend(nb::handle tensor);

class Route {
 public:
  // `resolved` is what the resolver gave for `tensor`. Both must outlive the route.
  Route(nb::object resolved, nb::handle tensor);
  Route(const Route&) = delete;

  // Returns the back end's error, if any. Then `warning` holds its warning, if any.
  template <class Problem>
  const char* launch(Entry<Problem> Backend::* entry, const Problem& problem) {
    if (backend->notes_problems || !backend->tuned.empty()) choose_for(name_of(problem));
    const char* error;
    {
      const nb::gil_scoped_release unlocked;
      error = (backend->*entry)(&launch_, &problem);
    }
    workspace_.clear();  // Torch's allocator keeps it until the stream is done with it.
    if (allocation_error_) std::rethrow_exception(allocation_error_);
    return error;
  }

  // Waits for the device, and clears the flag.
  bool take_clamp_flag();
  bool is_gpu() const { return backend->take_clamp_flag != nullptr; }

  const OpenBackend* backend;
  Dtype fp8;                  // What the quantizers give by default.
  bool hides_counts = false;  // Treat counts as a GPU's, even where they are on the host.
  bool debug = false, can_wait = true;
  std::string warning;

 private:
  void choose_for(std::string problem);
  static uint8_t* allocate(void* route, int64_t bytes);

  nb::object resolved_;
  nb::handle tensor_;
  Launch launch_;
  const char* callers_choice_ = "";
  std::string tuned_choice_;
  int32_t host_flag_ = 0;
  std::vector<Tensor> workspace_;
  std::exception_ptr allocation_error_;
};

}  // namespace genai_ops
