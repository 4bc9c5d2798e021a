// A view of one of the caller's tensors.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "core/arrays.h"

namespace genai_ops {

class Caller;

// Something of the caller's, such as an argument. Null stands for one that was left out.
struct Handle {
  void* object = nullptr;
  explicit operator bool() const { return object; }
};

using List = std::vector<Handle>;
using Shape = std::vector<int64_t>;

std::string to_text(const Shape& shape);
std::string to_text(double value);

class Tensor {
 public:
  Tensor(Caller& caller, Handle handle, const char* name, Dtype dtype, bool is_cpu, uint8_t* data,
         Shape shape, Shape strides)
      : caller_(&caller),
        handle_(handle),
        name_(name),
        dtype_(dtype),
        is_cpu_(is_cpu),
        data_(data),
        shape_(std::move(shape)),
        strides_(std::move(strides)) {}

  Handle handle() const { return handle_; }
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
  bool fits_its_storage() const;
  bool may_overlap(const Tensor& other) const;
  bool overlaps_itself() const;

  // The same tensor with no shape, which is cheaper to copy, and still tells its device.
  Tensor stand_in() const { return {*caller_, handle_, name_, dtype_, is_cpu_, nullptr, {}, {}}; }

  // For a later call, of a tensor that is known to fit its storage and to be unchanged.
  Tensor read_again(Caller& caller, const char* name) const {
    Tensor again = *this;
    again.caller_ = &caller, again.name_ = name, again.is_known_to_fit_ = true;
    return again;
  }

  // On the same device.
  Tensor new_empty(const Shape& shape, Dtype dtype, const char* name) const;
  Tensor reshaped(const Shape& shape) const;
  Tensor converted(Dtype dtype) const;

  // Waits for the device.
  Tensor on_host() const;

 private:
  const uint8_t* end() const;

  Caller* caller_;
  Handle handle_;
  const char* name_;
  Dtype dtype_;
  bool is_cpu_, is_known_to_fit_ = false;
  uint8_t* data_;
  Shape shape_, strides_;
};

}  // namespace genai_ops
