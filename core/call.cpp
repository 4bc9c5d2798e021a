#include "core/call.h"

#include <algorithm>

namespace genai_ops {
namespace {

bool contains(Dtypes allowed, Dtype dtype) {
  return std::find(allowed.begin(), allowed.end(), dtype) != allowed.end();
}

std::string choices(Caller& caller, Dtypes allowed) {
  std::string text = caller.dtype_name(allowed[0]);
  for (size_t i = 1; i < allowed.size(); ++i) {
    text += (i + 1 < allowed.size() ? ", " : " or ") + caller.dtype_name(allowed[i]);
  }
  return text;
}

}  // namespace

Tensor Call::tensor(Handle object, const char* name, Dtypes allowed, const char* dtype_hint) {
  Tensor tensor = naming_the_op([&] { return caller_.tensor(object, name); });
  if (!first_) {
    first_ = tensor.stand_in();
  } else if (!(first_->is_cpu() && tensor.is_cpu()) && !caller_.share_a_device(*first_, tensor)) {
    fail(name + (" is on " + caller_.device_name(tensor)) + ", but " + first_->name() + " is on " +
         caller_.device_name(*first_));
  }
  if (!contains(allowed, tensor.dtype())) {
    raise(Error::Kind::type, tensor.name() + (" has dtype " + caller_.dtype_name(tensor)) +
                                 ", but must be " + choices(caller_, allowed) + dtype_hint);
  }
  if (!tensor.fits_its_storage()) {
    fail(tensor.label() + " has no memory behind it: its storage was freed or shrunk");
  }
  if (!tensor.is_cpu() && reinterpret_cast<uintptr_t>(tensor.data()) % size_of(tensor.dtype())) {
    fail(tensor.label() + " starts at an address that is not a multiple of its elements' size");
  }
  return tensor;
}

std::optional<Tensor> Call::optional_tensor(Handle object, const char* name, Dtypes allowed) {
  if (!object) return std::nullopt;
  return tensor(object, name, allowed);
}

Dtype Call::require_dtype(Dtype dtype, const char* name, Dtypes allowed) const {
  if (contains(allowed, dtype)) return dtype;
  const std::string given =
      dtype == Dtype::other ? "a type that no op takes" : caller_.dtype_name(dtype);
  raise(Error::Kind::type, name + (" is " + given) + ", but must be " + choices(caller_, allowed));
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
  return kept_name(list + ("[" + std::to_string(index) + "]"));
}

void Call::fail(const std::string& message) const { raise(Error::Kind::value, message); }

void Call::fail_shape(const Tensor& tensor, const std::string& wanted) const {
  fail(tensor.name() + (" has shape " + to_text(tensor.shape())) + ", but " + wanted);
}

void Call::warn(const std::string& message) const { caller_.warn(op_ + (": " + message)); }

void Call::raise(Error::Kind kind, const std::string& message) const {
  throw Error(kind, op_ + (": " + message));
}

}  // namespace genai_ops
