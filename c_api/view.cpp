#include "c_api/view.h"

#include <algorithm>

namespace genai_ops::c_api {
namespace {

// In the order of genai_ops_dtype, from 1.
constexpr Dtype kDtypes[] = {Dtype::f32,      Dtype::f16,  Dtype::bf16,     Dtype::e4m3fn,
                             Dtype::e4m3fnuz, Dtype::e5m2, Dtype::e5m2fnuz, Dtype::i8,
                             Dtype::u8,       Dtype::i32,  Dtype::i64};
static_assert(std::size(kDtypes) == GENAI_OPS_INT64);

constexpr double kMostBytes = 0x1p47;

}  // namespace

int32_t number_of(Dtype dtype) {
  const Dtype* const found = std::ranges::find(kDtypes, dtype);
  return found == std::end(kDtypes) ? 0 : found - kDtypes + 1;
}

int64_t bytes_in(const char* name, const Shape& shape, Dtype dtype) {
  // An empty tensor's other sizes are multiplied too, in its strides and its count of rows.
  double bytes = size_of(dtype);
  for (const int64_t size : shape) bytes *= std::max<int64_t>(size, 1);
  if (bytes > kMostBytes) refuse(name + (" " + to_text(shape)) + " would take over 2^47 bytes");
  return std::ranges::count(shape, 0) ? 0 : int64_t(bytes);
}

View View::contiguous(const char* name, Dtype dtype, uint8_t* data, Shape shape) {
  Shape strides(shape.size(), 1);
  for (size_t dim = shape.size(); dim-- > 1;) strides[dim - 1] = strides[dim] * shape[dim];
  return {name, dtype, data, std::move(shape), std::move(strides)};
}

View View::of(const genai_ops_tensor* given, const char* name, uint8_t* stand_in) {
  const genai_ops_tensor tensor = copy_of(given, name);
  if (tensor.dtype < 1 || tensor.dtype > int32_t(std::size(kDtypes))) {
    throw Error(Error::Kind::type, name + (".dtype is " + std::to_string(tensor.dtype)) +
                                       ", which is no genai_ops_dtype");
  }
  require_range(name + std::string(".dims"), tensor.dims, 0, GENAI_OPS_MAX_DIMS);
  const Dtype dtype = kDtypes[tensor.dtype - 1];
  Shape shape(tensor.shape, tensor.shape + tensor.dims);
  Shape strides(tensor.strides, tensor.strides + tensor.dims);
  const auto is_negative = [](int64_t value) { return value < 0; };
  if (std::ranges::any_of(shape, is_negative) || std::ranges::any_of(strides, is_negative)) {
    refuse(name + (" has shape " + to_text(shape)) + " and strides " + to_text(strides) +
           ", but none may be negative");
  }
  const bool is_empty = !bytes_in(name, shape, dtype);
  uint8_t* const data = tensor.data ? static_cast<uint8_t*>(tensor.data) : stand_in;
  if (!data && !is_empty) refuse(name + (" " + to_text(shape)) + " has no data: it is NULL");
  if (reinterpret_cast<uintptr_t>(data) % size_of(dtype)) {
    refuse(name +
           std::string(" starts at an address that is not a multiple of its elements' size"));
  }
  if (is_empty || std::ranges::count(strides, 0) == tensor.dims) {
    return contiguous(name, dtype, data, std::move(shape));
  }
  double extent = 0;
  for (int dim = 0; dim < tensor.dims; ++dim) extent += double(shape[dim]) * strides[dim];
  if (extent * size_of(dtype) > kMostBytes) {
    refuse(name + (" has strides " + to_text(strides)) + ", which span over 2^47 bytes");
  }
  return {name, dtype, data, std::move(shape), std::move(strides)};
}

size_t View::extent_bytes() const {
  int64_t elements = 1;
  for (size_t dim = 0; dim < shape.size(); ++dim) elements += (shape[dim] - 1) * strides[dim];
  return std::ranges::count(shape, 0) ? 0 : elements * size_of(dtype);
}

}  // namespace genai_ops::c_api
