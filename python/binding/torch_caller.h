// Serves the core with torch's tensors. It reads them through their Python attributes, which
// outlive torch's C++ ABI.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/string_view.h>

#include <algorithm>

#include "core/caller.h"

namespace genai_ops {

namespace nb = nanobind;

// Looked up once, and never released: the interpreter may be gone when static objects die.
inline struct TorchNames {
  nb::handle module, tensor_type, dtype_type, get_num_threads, dtypes[size_t(Dtype::other)];
  nb::handle dtype, device, is_cpu, shape, stride, data_ptr, new_empty, dtype_keyword;
  nb::handle untyped_storage, nbytes, storage_offset;
} torch;
// `backend_resolver(tensor)` gives the Backend or the Python Route for a tensor's device, or a
// string that says why there is none.
inline nb::handle backend_resolver;

inline nb::object checked(PyObject* result) {
  if (!result) throw nb::python_error();
  return nb::steal(result);
}

inline nb::object call_method(nb::handle object, nb::handle name) { return object.attr(name)(); }

inline Handle handle_of(PyObject* object) { return {object == Py_None ? nullptr : object}; }
inline nb::handle of(Handle h) { return h ? static_cast<PyObject*>(h.object) : Py_None; }
inline nb::handle of(const Tensor& tensor) { return of(tensor.handle()); }
inline std::string text_of(nb::handle object) { return nb::str(object).c_str(); }

inline Shape to_shape(const nb::object& tuple) {
  Shape shape(NB_TUPLE_GET_SIZE(tuple.ptr()));
  for (size_t i = 0; i < shape.size(); ++i) {
    shape[i] = nb::cast<int64_t>(nb::handle(NB_TUPLE_GET_ITEM(tuple.ptr(), i)));
  }
  return shape;
}

inline nb::object to_tuple(const Shape& shape) {
  nb::object sizes = checked(PyTuple_New(shape.size()));
  for (size_t i = 0; i < shape.size(); ++i) {
    NB_TUPLE_SET_ITEM(sizes.ptr(), i, nb::int_(shape[i]).release().ptr());
  }
  return sizes;
}

// Must run once before anything else here.
inline void import_torch() {
  torch.module = nb::module_::import_("torch").release();
  const auto member = [](const char* name) { return nb::getattr(torch.module, name).release(); };
  const auto intern = [](const char* name) {
    return checked(PyUnicode_InternFromString(name)).release();
  };
  torch.tensor_type = member("Tensor"), torch.dtype_type = member("dtype");
  torch.get_num_threads = member("get_num_threads");
  for (int i = 0; i < int(Dtype::other); ++i) {
    // An older torch lacks the MX types, whose tensors are then bytes.
    torch.dtypes[i] = nb::getattr(torch.module, name_of(Dtype(i)), nb::none()).release();
  }
  torch.dtype = intern("dtype"), torch.device = intern("device"), torch.is_cpu = intern("is_cpu");
  torch.shape = intern("shape"), torch.stride = intern("stride");
  torch.data_ptr = intern("data_ptr"), torch.new_empty = intern("new_empty");
  torch.untyped_storage = intern("untyped_storage"), torch.nbytes = intern("nbytes");
  torch.storage_offset = intern("storage_offset");
  torch.dtype_keyword = nb::make_tuple(torch.dtype).release();
}

inline Dtype dtype_of(nb::handle torch_dtype) {
  const auto matches = [&](nb::handle known) { return known.is(torch_dtype); };
  return Dtype(std::ranges::find_if(torch.dtypes, matches) - torch.dtypes);
}

inline nb::handle torch_dtype_of(Dtype dtype) {
  return dtype < Dtype::other ? torch.dtypes[size_t(dtype)] : nb::handle(Py_None);
}

inline int torch_thread_count() { return nb::cast<int>(torch.get_num_threads()); }

inline Route route_of(nb::handle resolved) {
  const bool is_bare = !PyTuple_Check(resolved.ptr());
  Py_ssize_t field = 0;  // In the order of the Python Route's fields.
  const auto next = [&] { return nb::handle(PyTuple_GetItem(resolved.ptr(), field++)); };
  const OpenBackend* const backend = nb::cast<const OpenBackend*>(is_bare ? resolved : next());
  Route route{backend, backend->fp8, {backend->target, torch_thread_count()}};
  if (is_bare) return route;
  if (const nb::handle dtype = next(); !dtype.is_none()) route.fp8 = dtype_of(dtype);
  route.launch.device = nb::cast<int32_t>(next());
  route.launch.stream = reinterpret_cast<void*>(nb::cast<uintptr_t>(next()));
  route.hides_counts = nb::cast<bool>(next());
  route.can_wait = nb::cast<bool>(next());
  route.debug = nb::cast<bool>(next()) && route.can_wait;
  route.launch.choice = nb::cast<const char*>(next());
  return route;
}

inline uint8_t* data_pointer(nb::handle tensor) {
  return static_cast<uint8_t*>(PyLong_AsVoidPtr(call_method(tensor, torch.data_ptr).ptr()));
}

// A tensor that has been read already: see snapshot.h.
struct HeldTensor {
  nb::object tensor;
  Tensor view;
};
inline nb::handle held_tensor_type;

class TorchCaller : public Caller {
 public:
  TorchCaller() { kept_.reserve(8); }

  bool read(Handle h, int64_t& to) override { return nb::try_cast(of(h), to, false); }
  bool read(Handle h, double& to) override { return nb::try_cast(of(h), to, false); }
  bool read(Handle h, bool& to) override { return nb::try_cast(of(h), to, false); }
  bool read(Handle h, std::string_view& to) override { return nb::try_cast(of(h), to, false); }
  bool read(Handle h, Dtype& to) override {
    to = dtype_of(of(h));
    return of(h).type().is(torch.dtype_type);
  }
  bool read(Handle h, List& to) override {
    if (!nb::isinstance<nb::list>(of(h)) && !nb::isinstance<nb::tuple>(of(h))) return false;
    // The tuple keeps the items alive, should another thread change the list.
    PyObject* const items = of(keep(nb::tuple(of(h)))).ptr();
    to.resize(NB_TUPLE_GET_SIZE(items));
    for (size_t i = 0; i < to.size(); ++i) to[i] = handle_of(NB_TUPLE_GET_ITEM(items, i));
    return true;
  }
  std::string text(Handle h) override { return nb::repr(of(h)).c_str(); }

  Tensor tensor(Handle handle, const char* name) override {
    const nb::handle object = of(handle);
    if (object.type().is(held_tensor_type)) {
      return nb::inst_ptr<HeldTensor>(object)->view.read_again(*this, name);
    }
    if (!PyObject_TypeCheck(object.ptr(),
                            reinterpret_cast<PyTypeObject*>(torch.tensor_type.ptr()))) {
      throw Error(Error::Kind::type,
                  name + (" must be a tensor, not " + text_of(object.type().attr("__name__"))));
    }
    try {
      uint8_t* const data = data_of(object);
      Shape shape = to_shape(nb::getattr(object, torch.shape));
      // Asking for strides is slow, and those of one value or none mean nothing.
      Shape strides = std::ranges::all_of(shape, [](int64_t size) { return size <= 1; })
                          ? Shape(shape.size(), 1)
                          : to_shape(call_method(object, torch.stride));
      return Tensor(*this, handle, name, dtype_of(nb::getattr(object, torch.dtype)),
                    nb::getattr(object, torch.is_cpu).is(nb::handle(Py_True)), data,
                    std::move(shape), std::move(strides));
    } catch (const nb::python_error& error) {
      if (!error.matches(PyExc_RuntimeError)) throw;
      throw Error(Error::Kind::type, name + (" must be a dense tensor: " + text_of(error.value())));
    }
  }

  Route route(const Tensor& first) override {
    const nb::handle found = of(keep(backend_resolver(of(first))));
    if (!nb::isinstance<nb::str>(found)) return route_of(found);
    throw Error(Error::Kind::runtime,
                first.name() + (" is on " + device_name(first)) + ", but " + text_of(found));
  }

  bool share_a_device(const Tensor& a, const Tensor& b) override {
    return nb::getattr(of(a), torch.device).equal(nb::getattr(of(b), torch.device));
  }

  std::string device_name(const Tensor& t) override { return text_of(of(t).attr(torch.device)); }
  std::string dtype_name(Dtype dtype) override { return std::string("torch.") + name_of(dtype); }
  std::string dtype_name(const Tensor& t) override { return text_of(of(t).attr(torch.dtype)); }

  int64_t storage_bytes(const Tensor& t) override {
    const nb::object storage = call_method(of(t), torch.untyped_storage);
    return nb::cast<int64_t>(call_method(storage, torch.nbytes)) -
           nb::cast<int64_t>(call_method(of(t), torch.storage_offset)) * size_of(t.dtype());
  }

  Tensor new_empty(const Tensor& like, const Shape& shape, Dtype dtype, const char* name) override {
    const nb::object sizes = to_tuple(shape);
    // Torch parses new_empty(2, 3) half a microsecond faster than new_empty((2, 3)).
    constexpr size_t kMostSpread = 4;
    const bool is_spread = !shape.empty() && shape.size() <= kMostSpread;
    PyObject* arguments[kMostSpread + 2] = {of(like).ptr(), sizes.ptr()};
    const size_t count = 1 + (is_spread ? shape.size() : 1);
    for (size_t i = 1; is_spread && i < count; ++i)
      arguments[i] = NB_TUPLE_GET_ITEM(sizes.ptr(), i - 1);
    arguments[count] = torch_dtype_of(dtype).ptr();
    const Handle made = keep(checked(nb::detail::vectorcall_method(
        torch.new_empty.ptr(), arguments, count, torch.dtype_keyword.ptr())));
    Shape strides(shape.size(), 1);
    for (size_t dim = shape.size(); dim-- > 1;) strides[dim - 1] = strides[dim] * shape[dim];
    return {*this, made, name, dtype, like.is_cpu(), data_of(of(made)), shape, std::move(strides)};
  }

  // Torch cannot copy FP4.
  Tensor contiguous(const Tensor& t) override {
    const bool as_bytes = t.dtype() == Dtype::e2m1;
    const nb::object given =
        as_bytes ? of(t).attr("view")(torch_dtype_of(Dtype::u8)) : nb::borrow(of(t));
    return made_from(t, given.attr("contiguous")());
  }
  Tensor on_host(const Tensor& t) override { return made_from(t, of(t).attr("cpu")()); }

  Tensor reshaped(const Tensor& t, const Shape& shape) override {
    return made_from(t, of(t).attr("reshape")(to_tuple(shape)));
  }

  Tensor transposed(const Tensor& t, const char* name) override {
    return tensor(keep(of(t).attr("mT")), name);
  }

  Tensor converted(const Tensor& t, Dtype dtype) override {
    return made_from(t, of(t).attr("to")(torch_dtype_of(dtype)));
  }

  // As bytes, since not every torch release pads FP8.
  Tensor padded(const Tensor& t, int64_t zeros) override {
    const nb::object bytes =
        torch.module.attr("constant_pad_nd")(of(t).attr("view")(torch_dtype_of(Dtype::u8)),
                                             nb::make_tuple(0, bytes_of(t.dtype(), zeros)));
    return made_from(t, bytes.attr("view")(torch_dtype_of(t.dtype())));
  }

  Handle moved(const Tensor& t, Handle device) override {
    return keep(of(t).attr("to")(of(device)));
  }

  void copy(const Tensor& to, const Tensor& from) override {
    of(to).attr("data").attr("copy_")(of(from));
  }

  void fill_randomly(const Tensor& t) override { of(t).attr("random_")(); }

  bool needs_gradient(const Tensor& t) override {
    return nb::cast<bool>(of(t).attr("requires_grad")) &&
           nb::cast<bool>(torch.module.attr("is_grad_enabled")());
  }

  // Lets autograd notice if a tensor that it saved has been overwritten.
  void mark_written(const Tensor& t) override {
    torch.module.attr("autograd").attr("graph").attr("increment_version")(of(t));
  }

  void warn(const std::string& message) override {
    if (PyErr_WarnEx(PyExc_UserWarning, message.c_str(), 1)) throw nb::python_error();
  }

  void unlock() override { thread_ = PyEval_SaveThread(); }
  void lock() override { PyEval_RestoreThread(thread_); }

 private:
  virtual uint8_t* data_of(nb::handle tensor) { return data_pointer(tensor); }
  Handle keep(nb::object object) { return {kept_.emplace_back(std::move(object)).ptr()}; }
  Tensor made_from(const Tensor& t, nb::object made) { return tensor(keep(made), t.name()); }

  std::vector<nb::object> kept_;
  PyThreadState* thread_ = nullptr;
};

}  // namespace genai_ops
