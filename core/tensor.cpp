#include "core/tensor.h"

#include <algorithm>
#include <functional>
#include <numeric>

namespace genai_ops {
namespace {

// Looked up once, and never released: the interpreter may be gone when static objects die.
struct {
  nb::handle tensor_type, get_num_threads, dtypes[size_t(Dtype::other)];
  nb::handle dtype, is_cpu, shape, stride, data_ptr, new_empty, dtype_keyword;
  nb::handle untyped_storage, nbytes, storage_offset;
} torch;

nb::object checked(PyObject* result) {
  if (!result) throw nb::python_error();
  return nb::steal(result);
}

nb::object call_method(nb::handle object, nb::handle name) {
  return checked(PyObject_CallMethodNoArgs(object.ptr(), name.ptr()));
}

uint8_t* data_of(nb::handle tensor) {
  return static_cast<uint8_t*>(PyLong_AsVoidPtr(call_method(tensor, torch.data_ptr).ptr()));
}

Shape to_shape(const nb::object& tuple) {
  Shape shape(PyTuple_GET_SIZE(tuple.ptr()));
  for (size_t i = 0; i < shape.size(); ++i) {
    shape[i] = nb::cast<int64_t>(nb::handle(PyTuple_GET_ITEM(tuple.ptr(), i)));
  }
  return shape;
}

nb::object to_tuple(const Shape& shape) {
  nb::object sizes = checked(PyTuple_New(shape.size()));
  for (size_t i = 0; i < shape.size(); ++i) {
    PyTuple_SET_ITEM(sizes.ptr(), i, nb::int_(shape[i]).release().ptr());
  }
  return sizes;
}

}  // namespace

void throw_python(PyObject* type, const std::string& message) {
  PyErr_SetString(type, message.c_str());
  throw nb::python_error();
}

void import_torch() {
  const nb::module_ module = nb::module_::import_("torch");
  const auto member = [&](const char* name) { return nb::getattr(module, name).release(); };
  const auto intern = [](const char* name) {
    return checked(PyUnicode_InternFromString(name)).release();
  };
  torch.tensor_type = member("Tensor");
  torch.get_num_threads = member("get_num_threads");
  for (int i = 0; i < int(Dtype::other); ++i) torch.dtypes[i] = member(name_of(Dtype(i)));
  torch.dtype = intern("dtype");
  torch.is_cpu = intern("is_cpu");
  torch.shape = intern("shape");
  torch.stride = intern("stride");
  torch.data_ptr = intern("data_ptr");
  torch.new_empty = intern("new_empty");
  torch.untyped_storage = intern("untyped_storage");
  torch.nbytes = intern("nbytes");
  torch.storage_offset = intern("storage_offset");
  torch.dtype_keyword = nb::make_tuple(torch.dtype).release();
}

bool is_tensor(nb::handle object) {
  return PyObject_TypeCheck(object.ptr(), reinterpret_cast<PyTypeObject*>(torch.tensor_type.ptr()));
}

Dtype dtype_of(nb::handle torch_dtype) {
  const auto matches = [&](nb::handle known) { return known.is(torch_dtype); };
  return Dtype(std::find_if(std::begin(torch.dtypes), std::end(torch.dtypes), matches) -
               torch.dtypes);
}

nb::handle torch_dtype_of(Dtype dtype) { return torch.dtypes[size_t(dtype)]; }

int torch_thread_count() { return nb::cast<int>(torch.get_num_threads()); }

std::string to_text(const Shape& shape) {
  std::string text;
  for (const int64_t size : shape) text += (text.empty() ? "" : ", ") + std::to_string(size);
  return "[" + text + "]";
}

std::string to_text(double value) { return nb::repr(nb::float_(value)).c_str(); }

std::string to_text(Dtype dtype) { return std::string("torch.") + name_of(dtype); }

Tensor::Tensor(nb::object object, const char* name)
    : object_(std::move(object)),
      name_(name),
      dtype_(dtype_of(nb::getattr(object_, torch.dtype))),
      is_cpu_(nb::getattr(object_, torch.is_cpu).is(nb::handle(Py_True))),
      data_(data_of(object_)),
      shape_(to_shape(nb::getattr(object_, torch.shape))),
      strides_(to_shape(call_method(object_, torch.stride))) {}

int64_t Tensor::product(int64_t first_dim, int64_t end_dim) const {
  return std::accumulate(shape_.begin() + first_dim, shape_.begin() + end_dim, int64_t{1},
                         std::multiplies());
}

std::optional<Matrix> Tensor::as_matrix(int64_t first_dim) const {
  if (count() == 0) return Matrix{data_, 0};
  if (size(-1) > 1 && strides_.back() != 1) return std::nullopt;
  int64_t rows = 1, row_stride = size(-1);
  for (int64_t dim = dims() - 2; dim >= first_dim; --dim) {
    if (shape_[dim] == 1) continue;
    if (rows == 1) row_stride = strides_[dim];
    if (strides_[dim] != rows * row_stride) return std::nullopt;
    rows *= shape_[dim];
  }
  return Matrix{data_, row_stride * size_of(dtype_)};
}

Matrix Tensor::matrix(int64_t first_dim) {
  if (!as_matrix(first_dim)) make_contiguous();
  return *as_matrix(first_dim);
}

bool Tensor::is_contiguous() const {
  if (count() == 0) return true;
  int64_t expected = 1;
  for (int64_t dim = dims() - 1; dim >= 0; expected *= shape_[dim--]) {
    if (shape_[dim] > 1 && strides_[dim] != expected) return false;
  }
  return true;
}

uint8_t* Tensor::flat() {
  if (!is_contiguous()) make_contiguous();
  return data_;
}

void Tensor::make_contiguous() { *this = Tensor(object_.attr("contiguous")(), name_); }

const uint8_t* Tensor::end() const {
  if (count() == 0) return data_;
  int64_t bytes = size_of(dtype_);
  for (int64_t dim = 0; dim < dims(); ++dim) bytes += (shape_[dim] - 1) * stride_bytes(dim);
  return data_ + bytes;
}

bool Tensor::fits_its_storage() const {
  if (count() == 0) return true;
  const nb::object storage = call_method(object_, torch.untyped_storage);
  const int64_t held = nb::cast<int64_t>(call_method(storage, torch.nbytes));
  const int64_t first = nb::cast<int64_t>(call_method(object_, torch.storage_offset));
  return data_ && end() - data_ <= held - first * size_of(dtype_);
}

bool Tensor::may_overlap(const Tensor& other) const {
  return std::less()(data_, other.end()) && std::less()(other.data_, end());
}

// Errs towards yes for the interleaved layouts that only as_strided can make.
bool Tensor::overlaps_itself() const {
  if (count() == 0) return false;
  std::vector<std::pair<int64_t, int64_t>> by_stride;
  for (int64_t dim = 0; dim < dims(); ++dim) {
    if (shape_[dim] > 1) by_stride.emplace_back(strides_[dim], shape_[dim]);
  }
  std::sort(by_stride.begin(), by_stride.end());
  int64_t last = 0;
  for (const auto& [stride, size] : by_stride) {
    if (stride <= last) return true;
    last += stride * (size - 1);
  }
  return false;
}

Tensor Tensor::new_empty(const Shape& shape, Dtype dtype, const char* name) const {
  const nb::object sizes = to_tuple(shape);
  // Torch parses new_empty(2, 3) half a microsecond faster than new_empty((2, 3)).
  constexpr size_t kMostSpread = 4;
  const bool is_spread = !shape.empty() && shape.size() <= kMostSpread;
  PyObject* arguments[kMostSpread + 2] = {object_.ptr(), sizes.ptr()};
  const size_t count = 1 + (is_spread ? shape.size() : 1);
  for (size_t i = 1; is_spread && i < count; ++i)
    arguments[i] = PyTuple_GET_ITEM(sizes.ptr(), i - 1);
  arguments[count] = torch.dtypes[size_t(dtype)].ptr();
  Tensor result;
  result.object_ = checked(PyObject_VectorcallMethod(torch.new_empty.ptr(), arguments, count,
                                                     torch.dtype_keyword.ptr()));
  result.name_ = name;
  result.dtype_ = dtype;
  result.is_cpu_ = is_cpu_;
  result.data_ = data_of(result.object_);
  result.shape_ = shape;
  result.strides_.assign(shape.size(), 1);
  for (int64_t dim = result.dims() - 1; dim > 0; --dim) {
    result.strides_[dim - 1] = result.strides_[dim] * shape[dim];
  }
  return result;
}

Tensor Tensor::reshaped(const Shape& shape) const {
  return Tensor(object_.attr("reshape")(to_tuple(shape)), name_);
}

Tensor Tensor::converted(Dtype dtype) const {
  return dtype == dtype_ ? *this : Tensor(object_.attr("to")(torch.dtypes[size_t(dtype)]), name_);
}

}  // namespace genai_ops
