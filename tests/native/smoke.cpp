// Checks the CPU back end through its C interface, where Python cannot go: on emulated Arm and
// older x86 CPUs. The argument is the instruction set that the back end should choose.
#include <bit>
#include <cmath>
#include <cstdio>
#include <cstring>
#include <vector>

#include "core/backend.h"
#include "core/formats.h"

using namespace genai_ops;

namespace {

static_assert(kFormats[std::size(kFormats) - 2].bits(8, 256) == 4.5 * 2048 + 32, "NVFP4");
static_assert(k4x64.row_bytes(Dtype::i4, 129) == 128);

int passed = 0, failed = 0;
Backend backend;
Launch launch;

void expect(bool condition, const char* what) {
  ++(condition ? passed : failed);
  if (!condition) std::printf("failed: %s\n", what);
}

template <class T>
uint8_t* bytes(std::vector<T>& values) {
  return reinterpret_cast<uint8_t*>(values.data());
}

float value_of(uint8_t code, Dtype dtype) {
  const Fp8Format format = fp8_format(dtype);
  const int one = 1 << format.mantissa_bits, magnitude = code & 0x7F;
  const int exponent = magnitude / one, mantissa = magnitude % one;
  float value = std::ldexp(float(exponent ? one + mantissa : mantissa),
                           (exponent ? exponent : 1) - format.exponent_bias - format.mantissa_bits);
  if (value > format.largest) value = dtype == Dtype::e5m2 && !mantissa ? INFINITY : NAN;
  if (format.fnuz && code == 0x80) value = NAN;
  return code & 0x80 ? -value : value;
}

bool multiply(const GemmGroup& group, Dtype operands, Dtype results) {
  GemmProblem problem{};
  problem.x_dtype = problem.w_dtype = operands, problem.epilogue = {1, results, results};
  problem.groups = &group, problem.group_count = 1;
  return !backend.gemm(&launch, &problem);
}

void check_integers(int64_t rows, int64_t depth) {
  std::vector<int8_t> x(rows * depth), w(256 * depth);
  for (size_t i = 0; i < x.size(); ++i) x[i] = int8_t(i * 37 + 128);
  for (size_t i = 0; i < w.size(); ++i) w[i] = int8_t(i / depth + i % 3);
  std::vector<float> y(rows * 256);
  const GemmGroup group{
      rows, 256, depth, {bytes(x), depth}, {bytes(w), depth}, {bytes(y), 256 * 4}, {}, {}, nullptr};
  bool right = multiply(group, Dtype::i8, Dtype::f32);
  for (int64_t i = 0; i < rows * 256; ++i) {
    int32_t sum = 0;
    for (int64_t k = 0; k < depth; ++k) sum += x[i / 256 * depth + k] * w[i % 256 * depth + k];
    right &= y[i] == float(sum);
  }
  expect(right, "products of integers");
}

void check_silu_mul() {
  std::vector<float> x{-20, -1.5f, 0, 0.25f, 3, 50, 7}, up(x.size(), 2), y(x.size());
  const SiluMulProblem problem{
      1, int64_t(x.size()), Dtype::f32, {bytes(x), 0}, {bytes(up), 0}, {bytes(y), 0}, {}};
  bool right = !backend.silu_mul(&launch, &problem);
  for (size_t i = 0; i < x.size(); ++i) {
    const double exact = 2 * x[i] / (1 + std::exp(-double(x[i])));
    right &= std::abs(y[i] - exact) <= 0x1p-21 * std::abs(exact);
  }
  expect(right, "silu_mul");
}

// x[m, k] is the code m where k = m % depth, and w's row n is the code n throughout.
void check_products(Dtype dtype, int64_t rows, int64_t depth) {
  std::vector<uint8_t> x(rows * depth), w(256 * depth);
  for (int64_t m = 0; m < rows; ++m) x[m * depth + m % depth] = m + 1;
  for (int64_t i = 0; i < 256 * depth; ++i) w[i] = i / depth;
  std::vector<float> y(rows * 256);
  GemmGroup group{};
  group.m = rows, group.n = 256, group.k = depth;
  group.x = {bytes(x), depth}, group.w = {bytes(w), depth}, group.y = {bytes(y), 256 * 4};
  bool right = multiply(group, dtype, Dtype::f32);
  for (int64_t i = 0; i < rows * 256; ++i) {
    float sum = 0;
    for (int64_t k = 0; k < depth; ++k) {
      sum += value_of(x[i / 256 * depth + k], dtype) * value_of(i % 256, dtype);
    }
    right &= y[i] == sum || (std::isnan(y[i]) && std::isnan(sum));
  }
  expect(right, "products of codes");
}

// Every finite code's value, as a row whose scale is 1, comes back as that code and that value.
void check_round_trip(Dtype dtype) {
  std::vector<uint8_t> codes;
  std::vector<uint16_t> x;
  for (int code = 0; code < 256; ++code) {
    if (!std::isfinite(value_of(code, dtype))) continue;
    codes.push_back(code);
    x.push_back(std::bit_cast<uint32_t>(value_of(code, dtype)) >> 16);
  }
  std::vector<uint8_t> q(x.size());
  std::vector<uint16_t> y(x.size());
  std::vector<float> scale(1);
  QuantizeProblem quantize{};
  quantize.rows = 1, quantize.columns = quantize.by_row.q_columns = x.size();
  quantize.x_dtype = Dtype::bf16, quantize.q_dtype = dtype;
  quantize.x = {bytes(x), 0}, quantize.q = {bytes(q), 0};
  quantize.scale = {bytes(scale), 0, 0}, quantize.rule = kDividingRule;
  quantize.largest = largest_of(dtype);
  expect(!backend.quantize(&launch, &quantize) && q == codes && scale[0] == 1, "quantize");
  const DequantizeProblem back{
      1, quantize.columns, 1, 256, dtype, quantize.q, {bytes(y), 0}, quantize.scale};
  expect(!backend.dequantize(&launch, &back) && y == x, "dequantize");
}

// 1 * 2 + 0.5, with bf16 operands and an fp16 bias and result.
void check_16_bit_types() {
  std::vector<uint16_t> x{0x3F80}, w{0x4000}, bias{0x3800}, y{0};
  const GemmGroup group{1, 1, 1, {bytes(x), 0}, {bytes(w), 0}, {bytes(y), 0}, {}, {}, bytes(bias)};
  expect(multiply(group, Dtype::bf16, Dtype::f16) && y[0] == 0x4100, "bf16 and fp16");
}

}  // namespace

int main(int argc, char** argv) {
  if (argc != 2 || genai_ops_open(kBackendAbi, "", &backend)) return 2;
  launch = {backend.target, 2};
  expect(std::strcmp(backend.target_name, argv[1]) == 0, "the choice of instruction set");
  for (const Dtype dtype : {Dtype::e4m3fn, Dtype::e4m3fnuz, Dtype::e5m2, Dtype::e5m2fnuz}) {
    for (const int64_t rows : {1, 2, 3, 5, 255}) check_products(dtype, rows, 1);
    for (const int64_t rows : {3, 70}) check_products(dtype, rows, 300);
    check_round_trip(dtype);
  }
  for (const int64_t rows : {1, 3, 70}) check_integers(rows, 300);
  check_16_bit_types();
  check_silu_mul();
  std::printf("%s: %d passed, %d failed\n", backend.target_name, passed, failed);
  return failed != 0;
}
