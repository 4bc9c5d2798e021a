/* A C program's view of the interface, for the sanitizers to watch. It runs an FP8 and an INT4
 * GEMM, and then the same calls with each field spoiled in turn. Usage: bad_arguments BACKEND */
#include <genai_ops/genai_ops.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { M = 3, N = 20, K = 64, BUFFER_BYTES = 1 << 16 };
static int failures, refusals;

static void expect(int holds, int line) {
  if (!holds) ++failures, printf("line %d: %s\n", line, genai_ops_last_error());
}
#define WORKS(call) expect((call) == GENAI_OPS_OK && !*genai_ops_last_error(), __LINE__)
#define REFUSED(call, word) \
  (++refusals, expect((call) != GENAI_OPS_OK && strstr(genai_ops_last_error(), word), __LINE__))
#define SPOILED(value, field, bad, call, word) \
  do {                                         \
    char before[sizeof value];                 \
    memcpy(before, &value, sizeof value);      \
    value.field = bad;                         \
    REFUSED(call, word);                       \
    memcpy(&value, before, sizeof value);      \
  } while (0)

static void multiply(genai_ops_context* context, int is_int4) {
  /* Every code stands for 1, and every scale is 2. */
  const int row_bytes = is_int4 ? K / 2 : K, blocks = is_int4 ? K / 32 : 1;
  void* bytes = memset(malloc(N * row_bytes), is_int4 ? 0x11 : 0x38, N * row_bytes);
  float *twos = malloc(N * blocks * sizeof(float)), *x = malloc(M * K * sizeof(float));
  float* y = malloc(M * N * sizeof(float));
  for (int i = 0; i < N * blocks; ++i) twos[i] = 2;
  for (int i = 0; i < M * K; ++i) x[i] = 448;
  genai_ops_tensor codes =
      genai_ops_tensor_2d(bytes, is_int4 ? GENAI_OPS_UINT8 : GENAI_OPS_FLOAT8_E4M3FN, N, row_bytes);
  genai_ops_tensor scales = genai_ops_tensor_2d(twos, GENAI_OPS_FLOAT32, N, blocks);
  genai_ops_tensor input = genai_ops_tensor_2d(x, GENAI_OPS_FLOAT32, M, K);
  genai_ops_tensor output = genai_ops_tensor_2d(y, GENAI_OPS_FLOAT32, M, N);
  genai_ops_launch launch = {.struct_size = sizeof launch,
                             .workspace = malloc(BUFFER_BYTES),
                             .workspace_bytes = BUFFER_BYTES};
  genai_ops_pack_args pack = {.struct_size = sizeof pack,
                              .recipe = is_int4 ? "int4" : "rowwise",
                              .codes = &codes,
                              .scales = &scales};
  WORKS(genai_ops_packed_bytes(context, &pack, &pack.storage_bytes));
  pack.storage = malloc(pack.storage_bytes);

  genai_ops_weight* weight;
#define PACK genai_ops_pack(context, &launch, &pack, &weight)
  REFUSED(genai_ops_pack(context, &launch, &pack, NULL), "weight");
  REFUSED(genai_ops_packed_bytes(context, &pack, NULL), "bytes");
  SPOILED(pack, recipe, "fp7", PACK, "recipe");
  SPOILED(pack, codes, NULL, PACK, "codes");
  SPOILED(pack, storage_bytes, 16, PACK, "storage");
  SPOILED(scales, shape[0], N - 1, PACK, "scales");
  SPOILED(codes, dtype, GENAI_OPS_INT64, PACK, "codes");
  expect(weight == NULL, __LINE__);
  WORKS(PACK);

  genai_ops_gemm_args gemm = {
      .struct_size = sizeof gemm, .x = &input, .weight = weight, .y = &output};
#define GEMM genai_ops_gemm(context, &launch, &gemm)
  REFUSED(genai_ops_gemm(NULL, &launch, &gemm), "context");
  REFUSED(genai_ops_gemm(context, &launch, NULL), "args");
  SPOILED(gemm, struct_size, 0, GEMM, "struct_size");
  SPOILED(gemm, struct_size, (size_t)-1, GEMM, "struct_size");
  SPOILED(gemm, weight, NULL, GEMM, "weight");
  SPOILED(launch, struct_size, 1, GEMM, "launch");
  SPOILED(launch, threads, INT64_MAX, GEMM, "threads");
  SPOILED(launch, workspace, y, GEMM, "workspace");
  SPOILED(input, data, NULL, GEMM, "x");
  SPOILED(input, dims, -1, GEMM, "x.dims");
  SPOILED(input, dtype, 99, GEMM, "x.dtype");
  SPOILED(input, shape[0], INT64_MAX, GEMM, "x");
  SPOILED(input, shape[1], K - 1, GEMM, "x has shape");
  SPOILED(input, strides[0], INT64_MIN, GEMM, "strides");
  SPOILED(output, shape[1], N - 1, GEMM, "y has shape");
  SPOILED(output, data, x, GEMM, "overlaps");
  WORKS(GEMM);
  for (int i = 0; i < M * N; ++i) expect(y[i] == 448 * 2 * K, __LINE__);

  genai_ops_destroy_weight(weight);
  free(bytes), free(twos), free(x), free(y), free(launch.workspace), free(pack.storage);
}

int main(int argc, char** argv) {
  genai_ops_context* context;
  genai_ops_context_options options = {.struct_size = sizeof options, .backend = argv[argc - 1]};
  REFUSED(genai_ops_create_context(&options, NULL), "context");
  SPOILED(options, backend, "tpu", genai_ops_create_context(&options, &context), "tpu");
  SPOILED(options, device, 99, genai_ops_create_context(&options, &context), "device");
  WORKS(genai_ops_create_context(&options, &context));
  REFUSED(genai_ops_quantize(context, NULL, NULL), "args");
  REFUSED(genai_ops_fused_moe(context, NULL, NULL), "args");
  REFUSED(genai_ops_tbe(context, NULL, NULL), "args");
  REFUSED(genai_ops_counts_were_clamped(context, NULL, NULL), "were_clamped");
  multiply(context, 0), multiply(context, 1);
  genai_ops_destroy_context(context), genai_ops_destroy_context(NULL);
  genai_ops_destroy_weight(NULL);
  printf("%d refusals, %d failures\n", refusals, failures);
  return failures != 0;
}
