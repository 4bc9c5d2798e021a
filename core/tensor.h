// A torch tensor, read through its Python attributes. Those outlive torch's C++ ABI, which changes
// with every release.
#pragma once

#include <nanobind/nanobind.h>

#include <optional>
#include <string>
#include <vector>

#include "core/problems.h"

namespace genai_ops {

namespace nb = nanobind;

using Shape = std::vector<int64_t>;

std::string to_text(const Shape& shape);
std::string to_text(Dtype dtype);
std::string to_text(double value);

[[noreturn]] void throw_python(PyObject* type, const std::string& message);

// Must run once before anything else here.
void import_torch();
bool is_tensor(nb::handle object);
Dtype dtype_of(nb::handle torch_dtype);
nb::handle torch_dtype_of(Dtype dtype);
int torch_thread_count();

class Tensor {
 public:
  Tensor(nb::object object, const char* name);

  const nb::object& object() const { return object_; }
  const char* name() const { return name_; }
  Dtype dtype() const { return dtype_; }
  bool is_cpu() const { return is_cpu_; }
  uint8_t* data() const { return data_; }
  const Shape& shape() const { return shape_; }
  int64_t dims() const { return int64_t(shape_.size()); }
  int64_t size(int64_t dim) const { return shape_[dim < 0 ? dim + dims() : dim]; }
  int64_t stride_bytes(int64_t dim) const { return strides_[dim] * size_of(dtype_); }
  int64_t product(int64_t first_dim, int64_t end_dim) const;  // Of the sizes in that range.
  int64_t rows() const { return product(0, dims() - 1); }
  int64_t count() const { return dims() ? rows() * size(-1) : 1; }
  Shape leading_shape() const { return {shape_.begin(), shape_.end() - 1}; }

  // "WQ [256, 64]"
  std::string label() const { return name_ + (" " + to_text(shape_)); }

  // The dimensions from `first_dim` on as rows of adjacent elements, if the strides allow that.
  std::optional<Matrix> as_matrix(int64_t first_dim = 0) const;
  // The same, but copies the tensor when they do not. This object then holds the copy.
  Matrix matrix(int64_t first_dim = 0);
  // All elements, adjacent. Copies in the same way.
  uint8_t* flat();

  bool is_contiguous() const;
  // False once `untyped_storage().resize_()` has taken memory from under it, as FSDP does.
  bool fits_its_storage() const;
  bool may_overlap(const Tensor& other) const;
  bool overlaps_itself() const;

  // On the same device.
  Tensor new_empty(const Shape& shape, Dtype dtype, const char* name) const;
  Tensor reshaped(const Shape& shape) const;
  Tensor converted(Dtype dtype) const;

  // Waits for the device.
  Tensor on_host() const { return is_cpu_ ? *this : Tensor(object_.attr("cpu")(), name_); }

 private:
  Tensor() = default;
  void make_contiguous();
  const uint8_t* end() const;

  nb::object object_;
  const char* name_;
  Dtype dtype_;
  bool is_cpu_;
  uint8_t* data_;
  Shape shape_, strides_;
};

}  // namespace genai_ops
