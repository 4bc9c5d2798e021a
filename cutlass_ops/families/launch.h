// What each generated instance calls.
#pragma once

#include "cutlass_ops/device.h"
#include "cutlass_ops/families/arguments.h"

namespace genai_ops::cutlass_ops {

template <class C>
void launch(const char* name, const Work& work) {
  const ArgumentsFor<C> arguments(work);
  using Launcher = compat::Launcher<typename ArgumentsFor<C>::Kernel>;
  const size_t bytes = Launcher::get_workspace_size(arguments.made);
  const cutlass::Status status =
      Launcher{}.run(arguments.made, bytes ? work.allocate(bytes) : nullptr,
                     static_cast<cudaStream_t>(work.stream));
  if (status != cutlass::Status::kSuccess) fail_launch(name, cutlassGetStatusString(status));
}

}  // namespace genai_ops::cutlass_ops
