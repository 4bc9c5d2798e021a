#include "core/call.h"

#include <algorithm>
#include <utility>

namespace genai_ops {
namespace {

std::string text_of(nb::handle object) { return nb::str(object).c_str(); }

bool contains(Dtypes allowed, Dtype dtype) {
  return std::find(allowed.begin(), allowed.end(), dtype) != allowed.end();
}

std::string choices(Dtypes allowed) {
  std::string text = to_text(allowed[0]);
  for (size_t i = 1; i < allowed.size(); ++i) {
    text += (i + 1 < allowed.size() ? ", " : " or ") + to_text(allowed[i]);
  }
  return text;
}

}  // namespace

Tensor Call::read(nb::handle object, const char* name) const {
  if (!is_tensor(object)) {
    raise(PyExc_TypeError,
          name + (" must be a tensor, not " + text_of(object.type().attr("__name__"))));
  }
  try {
    return Tensor(nb::borrow(object), name);
  } catch (const nb::python_error& error) {
    if (!error.matches(PyExc_RuntimeError)) throw;
    raise(PyExc_TypeError, name + (" must be a dense tensor: " + text_of(error.value())));
  }
}

Tensor Call::tensor(nb::handle object, const char* name, Dtypes allowed, const char* dtype_hint) {
  Tensor tensor = read(object, name);
  if (!first_name_) {
    first_ = object;
    first_name_ = name;
    on_cpu_ = tensor.is_cpu();
  } else if (!(on_cpu_ && tensor.is_cpu())) {
    const nb::object device = object.attr("device"), wanted = first_.attr("device");
    if (!device.equal(wanted)) {
      fail(name + (" is on " + text_of(device)) + ", but " + first_name_ + " is on " +
           text_of(wanted));
    }
  }
  if (!contains(allowed, tensor.dtype())) {
    raise(PyExc_TypeError, name + (" has dtype " + text_of(object.attr("dtype"))) +
                               ", but must be " + choices(allowed) + dtype_hint);
  }
  if (!tensor.fits_its_storage()) {
    fail(tensor.label() + " has no memory behind it: its storage was freed or shrunk");
  }
  if (!tensor.is_cpu() && reinterpret_cast<uintptr_t>(tensor.data()) % size_of(tensor.dtype())) {
    fail(tensor.label() + " starts at an address that is not a multiple of its elements' size");
  }
  return tensor;
}

std::optional<Tensor> Call::optional_tensor(nb::handle object, const char* name, Dtypes allowed) {
  if (object.is_none()) return std::nullopt;
  return tensor(object, name, allowed);
}

Dtype Call::dtype(nb::handle torch_dtype, const char* name, Dtypes allowed) const {
  const Dtype dtype = dtype_of(torch_dtype);
  if (!contains(allowed, dtype)) {
    raise(PyExc_TypeError,
          name + (" is " + text_of(torch_dtype)) + ", but must be " + choices(allowed));
  }
  return dtype;
}

void Call::require_dims(const Tensor& tensor, int64_t fewest, int64_t most,
                        const char* form) const {
  if (tensor.dims() < fewest || tensor.dims() > most) {
    fail_shape(tensor, std::string("must be ") + form);
  }
}

void Call::require_rows(const Tensor& tensor) const {
  require_dims(tensor, 1, INT64_MAX, "[..., K]");
}

void Call::require_one_value(const Tensor& tensor) const {
  if (tensor.count() != 1) fail(tensor.label() + " must hold exactly one value");
}

void Call::require_positive(int64_t value, const char* name) const {
  if (value < 1 || value > INT32_MAX) {
    fail(name + (" is " + std::to_string(value)) + ", but must be from 1 to 2^31 - 1");
  }
}

const char* Call::item_name(const char* list, size_t index) {
  return item_names_.emplace_front(list + ("[" + std::to_string(index) + "]")).c_str();
}

void Call::fail(const std::string& message) const { raise(PyExc_ValueError, message); }

void Call::fail_shape(const Tensor& tensor, const std::string& wanted) const {
  fail(tensor.name() + (" has shape " + to_text(tensor.shape())) + ", but " + wanted);
}

void Call::warn(const std::string& message) const {
  if (PyErr_WarnFormat(PyExc_UserWarning, 1, "%s: %s", op_, message.c_str())) {
    throw nb::python_error();
  }
}

void Call::raise(PyObject* type, const std::string& message) const {
  throw_python(type, op_ + (": " + message));
}

Route& Call::route() const {
  if (route_) return *route_;
  nb::object found = resolve_backend(first_);
  if (nb::isinstance<nb::str>(found)) {
    raise(PyExc_RuntimeError,
          first_name_ + (" is on " + text_of(first_.attr("device"))) + ", but " + text_of(found));
  }
  return route_.emplace(std::move(found), first_);
}

void Call::check_counts(const Tensor& counts, CountsCheck check) const {
  if (counts.is_cpu() && !route().hides_counts) return check(counts);
  if (!route().debug) return;
  route().take_clamp_flag();  // An earlier call may have set it.
  late_checks_.emplace_front(counts, std::move(check));
}

void Call::check_if_flagged(const Tensor& counts, CountsCheck check) const {
  if (route().is_gpu()) return check_counts(counts, std::move(check));
  late_checks_.emplace_front(counts, std::move(check));
}

void Call::finish_launch(const char* error) const {
  if (error) raise(PyExc_RuntimeError, error);
  if (!route_->warning.empty()) warn(std::exchange(route_->warning, {}));
  if (late_checks_.empty() || !route_->take_clamp_flag()) return;
  for (const auto& [counts, check] : late_checks_) {
    check(counts.on_host());
  }
}

}  // namespace genai_ops
