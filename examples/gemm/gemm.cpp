// Quantizes a weight to FP8 and to INT4, packs it, multiplies by it, and checks the result.
// Usage: gemm [cpu | cutlass-sim-sm90 | ck-sim-gfx942 | ck-sim-gfx950]
//
// A simulator takes host memory, but follows a GPU's rules: the caller brings every buffer. For a
// real GPU, allocate the same buffers on the device, and set launch.stream.
#include <genai_ops/genai_ops.h>

#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <string>
#include <vector>

constexpr int M = 4, N = 64, K = 256;

void check(genai_ops_status status) {
  if (status == GENAI_OPS_OK) return;
  std::fprintf(stderr, "%s\n", genai_ops_last_error());
  std::exit(1);
}

template <class Struct>
Struct zeroed() {
  Struct value{};
  value.struct_size = sizeof value;
  return value;
}

// Asks how much workspace the call needs, and then runs it.
template <class Function, class Args>
void run(Function function, const genai_ops_context* context, const Args& args) {
  auto launch = zeroed<genai_ops_launch>();
  size_t bytes = 0;
  launch.workspace_needed = &bytes;
  check(function(context, &launch, &args));
  std::vector<char> workspace(bytes);
  launch.workspace_needed = nullptr;
  launch.workspace = workspace.data(), launch.workspace_bytes = bytes;
  check(function(context, &launch, &args));
}

std::vector<float> multiply(const genai_ops_context* context, const std::string& recipe,
                            std::vector<float> x, std::vector<float> w) {
  const bool is_int4 = recipe == "int4";
  std::vector<float> y(M * N), scale_memory(N * K / 32);
  std::vector<char> code_memory(N * K);
  const auto floats = genai_ops_tensor_2d(w.data(), GENAI_OPS_FLOAT32, N, K);
  const auto codes = is_int4
                         ? genai_ops_tensor_2d(code_memory.data(), GENAI_OPS_UINT8, N, K / 2)
                         : genai_ops_tensor_2d(code_memory.data(), GENAI_OPS_FLOAT8_E4M3FN, N, K);
  const auto scales = is_int4
                          ? genai_ops_tensor_2d(scale_memory.data(), GENAI_OPS_BFLOAT16, N, K / 32)
                          : genai_ops_tensor_1d(scale_memory.data(), GENAI_OPS_FLOAT32, N);
  auto quantize = zeroed<genai_ops_quantize_args>();
  quantize.recipe = recipe.c_str();
  quantize.x = &floats, quantize.codes = &codes, quantize.scales = &scales;
  run(genai_ops_quantize, context, quantize);

  auto pack = zeroed<genai_ops_pack_args>();
  pack.recipe = recipe.c_str(), pack.codes = &codes, pack.scales = &scales;
  check(genai_ops_packed_bytes(context, &pack, &pack.storage_bytes));
  std::vector<char> storage(pack.storage_bytes);
  pack.storage = storage.data();
  genai_ops_weight* weight;
  check(genai_ops_pack(context, nullptr, &pack, &weight));

  const auto input = genai_ops_tensor_2d(x.data(), GENAI_OPS_FLOAT32, M, K);
  const auto output = genai_ops_tensor_2d(y.data(), GENAI_OPS_FLOAT32, M, N);
  auto gemm = zeroed<genai_ops_gemm_args>();
  gemm.x = &input, gemm.weight = weight, gemm.y = &output;
  run(genai_ops_gemm, context, gemm);
  genai_ops_destroy_weight(weight);
  return y;
}

int main(int argc, char** argv) {
  const std::string backend = argc > 1 ? argv[1] : "cpu";
  if (backend == "ck" || backend == "cutlass") {
    return std::fputs("this example's buffers are on the host\n", stderr), 1;
  }
  auto options = zeroed<genai_ops_context_options>();
  options.backend = backend.c_str();
  genai_ops_context* context;
  check(genai_ops_create_context(&options, &context));

  std::vector<float> x(M * K), w(N * K);
  for (float& value : x) value = std::rand() % 2001 / 1000.0f - 1;
  for (float& value : w) value = std::rand() % 2001 / 1000.0f - 1;
  bool is_right = true;
  for (const char* recipe : {"rowwise", "int4"}) {
    const std::vector<float> y = multiply(context, recipe, x, w);
    double error = 0, size = 0;
    for (int i = 0; i < M * N; ++i) {
      double exact = 0;
      for (int k = 0; k < K; ++k) exact += x[i / N * K + k] * w[i % N * K + k];
      error += (y[i] - exact) * (y[i] - exact), size += exact * exact;
    }
    error = std::sqrt(error / size);
    std::printf("%s on %s: %.1f%% from the float result\n", recipe,
                genai_ops_context_target(context), 100 * error);
    is_right = is_right && error < 0.1;
  }
  genai_ops_destroy_context(context);
  return is_right ? 0 : 1;
}
