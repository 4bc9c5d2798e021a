#include "core/tensor.h"

#include <algorithm>
#include <charconv>
#include <functional>
#include <numeric>

#include "core/caller.h"

namespace genai_ops {

std::string to_text(const Shape& shape) {
  std::string text;
  for (const int64_t size : shape) text += (text.empty() ? "" : ", ") + std::to_string(size);
  return "[" + text + "]";
}

std::string to_text(double value) {
  char digits[32];
  const std::string text(digits, std::to_chars(digits, std::end(digits), value).ptr);
  return text.find_first_of(".en") == text.npos ? text + ".0" : text;
}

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
  if (!as_matrix(first_dim)) *this = caller_->contiguous(*this);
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
  if (!is_contiguous()) *this = caller_->contiguous(*this);
  return data_;
}

const uint8_t* Tensor::end() const {
  if (count() == 0) return data_;
  int64_t bytes = size_of(dtype_);
  for (int64_t dim = 0; dim < dims(); ++dim) bytes += (shape_[dim] - 1) * stride_bytes(dim);
  return data_ + bytes;
}

bool Tensor::fits_its_storage() const {
  if (is_known_to_fit_) return true;
  return count() == 0 || (data_ && end() - data_ <= caller_->storage_bytes(*this));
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
  return caller_->new_empty(*this, shape, dtype, name);
}

Tensor Tensor::reshaped(const Shape& shape) const { return caller_->reshaped(*this, shape); }

Tensor Tensor::converted(Dtype dtype) const {
  return dtype == dtype_ ? *this : caller_->converted(*this, dtype);
}

Tensor Tensor::on_host() const { return is_cpu_ ? *this : caller_->on_host(*this); }

}  // namespace genai_ops
