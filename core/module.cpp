// The Python module genai_ops._core.
#include <nanobind/stl/string.h>
#include <nanobind/stl/unordered_map.h>

#include "core/call.h"
#include "core/ops.h"

NB_MODULE(_core, module) {
  using namespace genai_ops;
  nb::set_leak_warnings(false);  // Torch's dispatcher holds the kernels until the process ends.
  import_torch();

  nb::class_<OpenBackend>(module, "Backend")
      .def_ro("target_name", &OpenBackend::target_name)
      .def_ro("variant", &OpenBackend::variant)
      .def_ro("choices", &OpenBackend::choices)
      .def_rw("tuned", &OpenBackend::tuned)
      .def_rw("notes_problems", &OpenBackend::notes_problems)
      .def_ro("last_problem", &OpenBackend::last_problem)
      .def_prop_ro("fp8", [](const OpenBackend& backend) { return torch_dtype_of(backend.fp8); })
      .def_prop_ro("threaded", [](const OpenBackend& backend) { return backend.threaded != 0; });
  module.def("open_backend", open_backend);
  module.def("set_backend_resolver", set_backend_resolver);
  module.def("take_clamp_flag", [](nb::object route) {
    return Route(std::move(route), nb::none()).take_clamp_flag();
  });
  module.attr("PACK_ROWS") = kPackRows;
  module.attr("PACK_DEPTH") = kPackDepth;
  module.attr("PADDED_DEPTH") = kPaddedDepth;
  module.attr("SHUFFLE_SIDE") = kShuffleSide;
  module.attr("SHUFFLE_DEPTH") = kShuffleDepth;
  module.attr("GROUPWISE_SIDE") = kGroupwiseSide;
  module.attr("COMPILER") = GENAI_OPS_COMPILER;
  bind_single_gemms(module);
  bind_grouped_gemms(module);
  bind_list_gemms(module);
  bind_linear(module);
  bind_row_quantizers(module);
  bind_block_quantizers(module);
  bind_whole_quantizers(module);
  bind_pointwise(module);
  bind_tbe(module);
  bind_bucketize(module);
}
