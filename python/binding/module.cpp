// The Python module genai_ops._core. It has a function for each row of the core's table of ops.
#include <nanobind/stl/string.h>
#include <nanobind/stl/unordered_map.h>
#include <nanobind/stl/vector.h>

#include "core/formats.h"
#include "core/gemm/packing.h"
#include "core/mixed.h"
#include "core/moe/moe_ops.h"
#include "core/ops.h"
#include "python/binding/snapshot.h"

namespace genai_ops {
namespace {

using namespace nb::literals;

// NotImplemented tells Python to let torch's dispatcher convert the arguments, or refuse them.
nb::object run(const Op& op, Caller& caller, const nb::args& arguments) {
  if (arguments.size() != op.arity) return nb::not_implemented();
  Handle handles[Op::kMostArguments];
  for (size_t i = 0; i < op.arity; ++i)
    handles[i] = handle_of(NB_TUPLE_GET_ITEM(arguments.ptr(), i));
  const std::optional<Results> results = op.run(caller, handles);
  if (!results) return nb::not_implemented();
  if (results->form == Results::Form::single) return nb::borrow(of(results->tensors[0]));
  nb::list tensors;
  for (const Handle tensor : results->tensors) tensors.append(of(tensor));
  return results->form == Results::Form::list ? nb::object(tensors) : nb::tuple(tensors);
}

// Takes meta tensors, and lists the launches that a back end would make for them.
class ExplainingCaller : public TorchCaller {
 public:
  ExplainingCaller(const OpenBackend& backend, const char* architecture, int32_t units)
      : backend_(backend), explainer_{add_step, &steps, architecture, units} {}

  Route route(const Tensor&) override {
    Route route{&backend_, backend_.fp8, {backend_.target, torch_thread_count()}, true, false};
    route.launch.explainer = &explainer_;
    return route;
  }
  void warn(const std::string& message) override { warnings.push_back(message); }

  std::vector<Step> steps;
  std::vector<std::string> warnings;

 private:
  static void add_step(void* to, const Step& step) {
    static_cast<std::vector<Step>*>(to)->push_back(step);
  }
  // Aligned as an allocator's memory is, and apart from every other tensor. Nothing reads it.
  uint8_t* data_of(nb::handle) override { return reinterpret_cast<uint8_t*>(++tensors_ << 48); }

  const OpenBackend& backend_;
  Explainer explainer_;
  uintptr_t tensors_ = 0;
};

// Gives a (kernel, tile, blocks, k_slices) for each launch, and the warnings.
nb::object explain(const Op& op, const OpenBackend& backend, const char* architecture,
                   int32_t units, const nb::args& arguments) {
  ExplainingCaller caller(backend, architecture, units);
  if (nb::object result = run(op, caller, arguments); result.is(nb::not_implemented()))
    return result;
  nb::list steps;
  for (const auto& [kernel, tile, blocks, k_slices] : caller.steps) {
    steps.append(
        nb::make_tuple(kernel, nb::make_tuple(tile[0], tile[1], tile[2]), blocks, k_slices));
  }
  return nb::make_tuple(steps, caller.warnings);
}

void raise_in_python(const std::exception_ptr& thrown, void*) {
  try {
    std::rethrow_exception(thrown);
  } catch (const Error& error) {
    PyObject* const types[] = {PyExc_TypeError, PyExc_ValueError, PyExc_RuntimeError,
                               PyExc_OSError};
    PyErr_SetString(types[int(error.kind)], error.what());
  }
}

nb::dict formats() {
  const auto sizes = [](ScaleBlock block) { return nb::make_tuple(block.rows, block.depth); };
  const auto stored = [](Dtype type) {
    return torch_dtype_of(type < Dtype::e8m0 ? type : Dtype::u8);
  };
  nb::dict rows;
  const nb::handle dict = rows.type();
  for (const Format& format : kFormats) {
    rows[format.name] =
        dict("element"_a = stored(format.element), "element_name"_a = name_of(format.element),
             "bits"_a = bit_width(format.element), "scale"_a = stored(format.scale),
             "block"_a = sizes(format.block), "is_mixed"_a = format.is_mixed(),
             "has_fp8_rows"_a = format.has_fp8_rows(), "tensor_scale"_a = format.tensor_scale,
             "activations"_a = torch_dtype_of(format.activations),
             "activation_block"_a = sizes(format.activation_block),
             "multiplies"_a = format.rule.multiplies, "amax_floor"_a = format.rule.amax_floor);
  }
  return rows;
}

void bind_snapshots(nb::module_& module) {
  static constexpr traverseproc kTraverse = [](PyObject* self, visitproc visit, void* arg) {
    Py_VISIT(Py_TYPE(self));
    return nb::inst_ready(self) ? nb::inst_ptr<Snapshot>(self)->traverse(visit, arg) : 0;
  };
  static const PyType_Slot slots[] = {{Py_tp_traverse, reinterpret_cast<void*>(kTraverse)}, {}};
  held_tensor_type = nb::class_<HeldTensor>(module, "HeldTensor");
  nb::class_<Snapshot>(module, "Snapshot", nb::type_slots(slots))
      .def(nb::init<const std::vector<nb::object>&, const std::vector<nb::dict>&>())
      .def("hold", &Snapshot::hold)
      .def("is_current", &Snapshot::is_current);
}

void bind_backends(nb::module_& module) {
  nb::class_<OpenBackend>(module, "Backend")
      .def_ro("target_name", &OpenBackend::target_name)
      .def_ro("variant", &OpenBackend::variant)
      .def_ro("variants", &OpenBackend::variants)
      .def_ro("choices", &OpenBackend::choices)
      .def_rw("tuned", &OpenBackend::tuned)
      .def_rw("notes_problems", &OpenBackend::notes_problems)
      .def_ro("last_problem", &OpenBackend::last_problem)
      .def_prop_ro(
          "kernels",
          [](const OpenBackend& backend) {
            const auto& [gemm, quantize, tbe, bucketize] = backend.kernels;
            return std::unordered_map<std::string, const char*>{
                {"gemm", gemm}, {"quantize", quantize}, {"tbe", tbe}, {"bucketize", bucketize}};
          })
      .def("layout_for",
           [](const OpenBackend& backend, nb::handle dtype, int64_t k, bool has_fp8_rows,
              bool is_mixed) {
             return backend.layout_for({backend.target, dtype_of(dtype), k, has_fp8_rows, is_mixed})
                 .name;
           })
      .def_prop_ro("fp8", [](const OpenBackend& backend) { return torch_dtype_of(backend.fp8); })
      .def_prop_ro("threaded", [](const OpenBackend& backend) { return backend.threaded != 0; });
  module.def("open_backend", open_backend, "path"_a, "limit"_a, "only_explains"_a = false);
  module.def("set_backend_resolver", [](nb::object f) { backend_resolver = f.release(); });
  module.def("take_clamp_flag", [](nb::handle route) {
    TorchCaller caller;
    return take_clamp_flag(caller, route_of(route));
  });
  module.def("packed_form", [](std::string_view name, int64_t n, int64_t k, nb::handle dtype) {
    const WeightLayout& layout = layout_named(name);
    return nb::make_tuple(nb::tuple(nb::cast(packed_shape(layout, dtype_of(dtype), n, k))),
                          torch_dtype_of(packed_dtype(layout, dtype_of(dtype))));
  });
}

}  // namespace
}  // namespace genai_ops

NB_MODULE(_core, module) {
  using namespace genai_ops;
  nb::set_leak_warnings(false);  // Torch's dispatcher holds the kernels until the process ends.
  nb::register_exception_translator(raise_in_python);
  import_torch();
  bind_backends(module);
  bind_snapshots(module);
  module.attr("FORMATS") = formats();
  module.attr("BLOCK_DEPTH_UNIT") = kBlockDepthUnit;
  module.attr("SHUFFLE_SIDE") = kShuffleSide;
  module.attr("SHUFFLE_DEPTH") = kShuffleDepth;
  module.attr("GROUPWISE_SIDE") = kGroupwiseSide;
  module.attr("MIXED_BLOCK_UNIT") = kMixedBlockUnit;
  module.attr("SCALE_PANEL_ROWS") = kScalePanelRows;
  module.attr("SWIGLU_ALPHA") = kSwigluAlpha;
  module.attr("SWIGLU_LIMIT") = kSwigluLimit;
  module.attr("COMPILER") = GENAI_OPS_COMPILER;
  nb::module_ explained = module.def_submodule("explained");
  for (const auto family : kOpFamilies) {
    for (const Op& op : family()) {
      module.def(op.name, [op](nb::args arguments) {
        TorchCaller caller;
        return run(op, caller, arguments);
      });
      explained.def(op.name, [op](const OpenBackend& backend, const char* architecture,
                                  int32_t units, nb::args arguments) {
        return explain(op, backend, architecture, units, arguments);
      });
    }
  }
}
