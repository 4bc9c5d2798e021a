/* The C interface of genai-ops. It needs neither Python nor torch. docs/c-interface.md is its
 * manual.
 *
 * Start each struct as all zeros, and set its `struct_size` to its sizeof. A field that is left
 * zero has its default. Later versions only add fields at the end, so a program keeps working with
 * a newer library.
 *
 * No function throws, aborts or keeps a pointer to a struct. Any number of threads may share a
 * context and a weight, if each has its own workspace. */
#ifndef GENAI_OPS_GENAI_OPS_H
#define GENAI_OPS_GENAI_OPS_H

#include <stddef.h>
#include <stdint.h>

#define GENAI_OPS_API __attribute__((visibility("default")))

#ifdef __cplusplus
extern "C" {
#endif

/* ---- Errors */

typedef enum genai_ops_status {
  GENAI_OPS_OK = 0,
  GENAI_OPS_BAD_DTYPE,       /* A tensor has the wrong element type. */
  GENAI_OPS_BAD_ARGUMENT,    /* Any other fault in the arguments. */
  GENAI_OPS_FAILED,          /* The back end could not run the call, or memory ran out. */
  GENAI_OPS_UNAVAILABLE,     /* The back end is not installed, or does not suit the device. */
  GENAI_OPS_BUFFER_TOO_SMALL /* The workspace, or a weight's storage. */
} genai_ops_status;

/* Why this thread's last call failed, or "". The text lasts until the thread's next call. */
GENAI_OPS_API const char* genai_ops_last_error(void);

/* Such as "0.1.0". */
GENAI_OPS_API const char* genai_ops_version(void);

/* ---- Tensors */

typedef enum genai_ops_dtype {
  GENAI_OPS_FLOAT32 = 1,
  GENAI_OPS_FLOAT16,
  GENAI_OPS_BFLOAT16,
  GENAI_OPS_FLOAT8_E4M3FN,
  GENAI_OPS_FLOAT8_E4M3FNUZ,
  GENAI_OPS_FLOAT8_E5M2,
  GENAI_OPS_FLOAT8_E5M2FNUZ,
  GENAI_OPS_INT8,
  GENAI_OPS_UINT8, /* Also two 4-bit codes, the first in the low half; and an e8m0 scale. */
  GENAI_OPS_INT32,
  GENAI_OPS_INT64
} genai_ops_dtype;

#define GENAI_OPS_MAX_DIMS 4

/* A view of the caller's memory, on the context's device. */
typedef struct genai_ops_tensor {
  size_t struct_size;
  void* data;    /* Aligned to the size of an element. */
  int32_t dtype; /* A genai_ops_dtype. */
  int32_t dims;
  int64_t shape[GENAI_OPS_MAX_DIMS];
  int64_t strides[GENAI_OPS_MAX_DIMS]; /* In elements. If all are 0, the tensor is contiguous. */
} genai_ops_tensor;

/* These three describe contiguous tensors. */
static inline genai_ops_tensor genai_ops_tensor_1d(void* data, int32_t dtype, int64_t size) {
  genai_ops_tensor tensor = {sizeof(genai_ops_tensor), data, dtype, 1, {size}, {0}};
  return tensor;
}
static inline genai_ops_tensor genai_ops_tensor_2d(void* data, int32_t dtype, int64_t rows,
                                                   int64_t columns) {
  genai_ops_tensor tensor = {sizeof(genai_ops_tensor), data, dtype, 2, {rows, columns}, {0}};
  return tensor;
}
static inline genai_ops_tensor genai_ops_tensor_3d(void* data, int32_t dtype, int64_t groups,
                                                   int64_t rows, int64_t columns) {
  genai_ops_tensor tensor = {sizeof tensor, data, dtype, 3, {groups, rows, columns}, {0}};
  return tensor;
}

/* ---- Contexts and launches */

/* One back end on one device. */
typedef struct genai_ops_context genai_ops_context;

typedef struct genai_ops_context_options {
  size_t struct_size;
  /* "cpu" (the default), "cutlass" for NVIDIA or "ck" for AMD; or a simulator, which takes host
   * memory: "cutlass-sim-sm90", "ck-sim-gfx942" or "ck-sim-gfx950". */
  const char* backend;
  int64_t device; /* The GPU's number. */
  /* Hears of a call that works, but is slow or has repaired its input. By default, stderr does. */
  void (*warn)(void* user_data, const char* message);
  void* user_data;
} genai_ops_context_options;

/* `options` may be NULL. */
GENAI_OPS_API genai_ops_status genai_ops_create_context(const genai_ops_context_options* options,
                                                        genai_ops_context** context);
GENAI_OPS_API void genai_ops_destroy_context(genai_ops_context* context);

/* The instruction set or the GPU's architecture, such as "avx2-zen" or "gfx942". */
GENAI_OPS_API const char* genai_ops_context_target(const genai_ops_context* context);

/* The genai_ops_dtype of the FP8 that the device multiplies fastest. */
GENAI_OPS_API int32_t genai_ops_context_fp8(const genai_ops_context* context);

/* Where one call runs. NULL stands for one that is all zeros. */
typedef struct genai_ops_launch {
  size_t struct_size;
  void* stream; /* A cudaStream_t or a hipStream_t. */
  /* Scratch memory on the device, which is in use until the stream has run the call. On a CPU it
   * may be NULL, and the call then allocates what it needs. */
  void* workspace;
  size_t workspace_bytes;
  /* If this is set, the call runs nothing. It checks its arguments, whose `data` may be NULL, and
   * stores how many bytes of workspace it would need. */
  size_t* workspace_needed;
  int64_t threads;      /* For a CPU. The default is OpenMP's. */
  int32_t debug;        /* Wait for a GPU, and fail on a bad group size or expert index. */
  int32_t is_capturing; /* The stream is being captured into a graph, so the call must not wait. */
} genai_ops_launch;

/* A GPU clamps a bad group size or expert index, since it cannot report one without waiting. This
 * waits for the stream, and stores 1 if that has happened on the device since it was last asked. */
GENAI_OPS_API genai_ops_status genai_ops_counts_were_clamped(const genai_ops_context* context,
                                                             const genai_ops_launch* launch,
                                                             int32_t* were_clamped);

/* ---- Quantizing
 *
 * recipe                   codes [N, K]      scales
 * "rowwise", "weight-only" FLOAT8_E4M3FN     FLOAT32 [N]
 * "groupwise"              FLOAT8_E4M3FN     FLOAT32 [ceil(N / 128), ceil(K / 128)]
 * "tensorwise"             FLOAT8_E4M3FN     FLOAT32 [1]
 * "int8"                   INT8              FLOAT32 [N]
 * "int4"                   UINT8 [N, K / 2]  BFLOAT16 [N, K / 32], or other groups along K
 * "mxfp4"                  UINT8 [N, K / 2]  UINT8 [N, K / 32]
 * "nvfp4"                  UINT8 [N, K / 2]  FLOAT8_E4M3FN [N, K / 16]
 * "mxfp8"                  FLOAT8_E4M3FN     UINT8 [N, K / 32] */

typedef struct genai_ops_quantize_args {
  size_t struct_size;
  const char* recipe;
  const genai_ops_tensor* x; /* FLOAT32, FLOAT16 or BFLOAT16. */
  const genai_ops_tensor* codes;
  const genai_ops_tensor* scales;
  /* For "nvfp4": one FLOAT32 that multiplies x first, usually 2688 / x's largest magnitude. */
  const genai_ops_tensor* global_scale;
  /* x is a GEMM's input, and not a weight. Its codes may then be of any FP8 type, and "groupwise"
   * gives each row its own scales: [M, ceil(K / 128)]. */
  int64_t is_input;
} genai_ops_quantize_args;

GENAI_OPS_API genai_ops_status genai_ops_quantize(const genai_ops_context* context,
                                                  const genai_ops_launch* launch,
                                                  const genai_ops_quantize_args* args);

/* ---- Weights */

/* A weight in the layout that its back end multiplies fastest, with its scales and bias. */
typedef struct genai_ops_weight genai_ops_weight;

/* For a grouped GEMM or for experts, each tensor has one more dimension, G, in front. */
typedef struct genai_ops_pack_args {
  size_t struct_size;
  const char* recipe; /* One of those above, or "bf16" for BFLOAT16 "codes" with no scales. */
  const genai_ops_tensor* codes;
  const genai_ops_tensor* scales; /* Those of "int4" may be of any float type. */
  /* The next three are optional. */
  const genai_ops_tensor* zero_points; /* For "int4": INT8 from -8 to 7, one for each scale. */
  const genai_ops_tensor* factor;      /* For "nvfp4": one FLOAT32, 1 / global_scale. */
  const genai_ops_tensor* bias;        /* [N], of any float type. */
  /* "int8" multiplies a 4-bit weight in integers, which is faster on a CPU. */
  const char* activations;
  /* Memory on the device, which must outlive the weight. On a CPU it may be NULL, and the weight
   * then has memory of its own. */
  void* storage;
  size_t storage_bytes;
} genai_ops_pack_args;

/* The storage that genai_ops_pack needs. The tensors' `data` may be NULL. */
GENAI_OPS_API genai_ops_status genai_ops_packed_bytes(const genai_ops_context* context,
                                                      const genai_ops_pack_args* args,
                                                      size_t* bytes);

/* Copies every tensor, so they may be freed once the stream has run the call. */
GENAI_OPS_API genai_ops_status genai_ops_pack(const genai_ops_context* context,
                                              const genai_ops_launch* launch,
                                              const genai_ops_pack_args* args,
                                              genai_ops_weight** weight);
GENAI_OPS_API void genai_ops_destroy_weight(genai_ops_weight* weight);

/* ---- GEMM: y = x * transpose(weight) + bias */

typedef struct genai_ops_gemm_args {
  size_t struct_size;
  const genai_ops_tensor* x; /* [..., K], of any float type. It is quantized as the recipe says. */
  const genai_ops_weight* weight;
  const genai_ops_tensor* y; /* [..., N], of any float type. */
  /* If these are given, x holds FP8 or INT8 codes, as genai_ops_quantize gives for an input.
   * A grouped GEMM of the "groupwise" recipe takes only floats. */
  const genai_ops_tensor* x_scales;
  /* For a weight of [G, N, K]: INT32 or INT64 [G]. Each group takes that many rows of x [M, K] in
   * turn. Any rows of y after the last group are left as they are. */
  const genai_ops_tensor* group_sizes;
} genai_ops_gemm_args;

GENAI_OPS_API genai_ops_status genai_ops_gemm(const genai_ops_context* context,
                                              const genai_ops_launch* launch,
                                              const genai_ops_gemm_args* args);

/* ---- A mixture of experts: y = the weighted sum of down(activation(gate(x)) * up(x)) */

typedef struct genai_ops_moe_args {
  size_t struct_size;
  const genai_ops_tensor* x; /* [..., D], of any float type. */
  /* [E, 2I, D], with the gate's rows first; or [E, I, D], for experts with no gate. */
  const genai_ops_weight* gate_up;
  const genai_ops_weight *gate, *up;    /* [E, I, D] each, in place of gate_up. */
  const genai_ops_weight* down;         /* [E, D, I] */
  const genai_ops_tensor* topk_ids;     /* INT32 or INT64 [..., top_k] */
  const genai_ops_tensor* topk_weights; /* [..., top_k], of any float type. */
  const genai_ops_tensor* y;            /* [..., D], of x's type. */
  /* Optional: UINT8, INT32 or INT64 for each expert that topk_ids may name, nonzero for those that
   * run here. The weights hold all the experts, or only these, in order. */
  const genai_ops_tensor* expert_mask;
  const char* activation; /* "silu" (the default), "gelu", "gelu_tanh", "relu", "relu2", "swiglu" */
  double limit;           /* Caps the gate, and clamps `up`. For "swiglu" the default is 7. */
  double alpha;           /* For "swiglu". The default is 1.702. */
  int64_t weights_first;  /* topk_weights multiply each expert's input, and not its result. */
} genai_ops_moe_args;

GENAI_OPS_API genai_ops_status genai_ops_fused_moe(const genai_ops_context* context,
                                                   const genai_ops_launch* launch,
                                                   const genai_ops_moe_args* args);

/* ---- Table-batched embedding (TBE). The three enums have FBGEMM's numbers. */

/* An integer row starts with an fp16 scale and an fp16 bias. Its codes follow, low bits first. */
typedef enum genai_ops_row_format {
  GENAI_OPS_ROWS_FP32 = 0,
  GENAI_OPS_ROWS_FP16,
  GENAI_OPS_ROWS_INT8,
  GENAI_OPS_ROWS_INT4,
  GENAI_OPS_ROWS_INT2,
  GENAI_OPS_ROWS_BF16,
  GENAI_OPS_ROWS_FP8
} genai_ops_row_format;

typedef enum genai_ops_pooling {
  GENAI_OPS_POOL_SUM = 0,
  GENAI_OPS_POOL_MEAN,
  GENAI_OPS_POOL_NONE
} genai_ops_pooling;

/* What an index or an offset that is out of range does. None reads outside a table. */
typedef enum genai_ops_bounds_check {
  GENAI_OPS_BOUNDS_FATAL = 0, /* The call fails. On a GPU it waits, unless it is being captured. */
  GENAI_OPS_BOUNDS_WARNING,   /* It is repaired in place. A CPU also warns. */
  GENAI_OPS_BOUNDS_IGNORE,    /* It is repaired in place. */
  GENAI_OPS_BOUNDS_NONE       /* A bad index adds nothing. */
} genai_ops_bounds_check;

/* The table of one input feature. Several features may have the same rows. */
typedef struct genai_ops_table {
  size_t struct_size;
  const genai_ops_tensor* rows; /* UINT8 [rows, bytes]. A row may end with padding. */
  int32_t format;               /* A genai_ops_row_format. */
  int32_t dim;                  /* The values in a row. */
  /* Optional: INT32 or INT64, the row of each index, or -1 where that has been pruned. */
  const genai_ops_tensor* remapping;
} genai_ops_table;

typedef struct genai_ops_tbe_args {
  size_t struct_size;
  const genai_ops_table* tables;   /* An array on the host. */
  int64_t table_count;             /* Up to 16384. */
  const genai_ops_tensor* indices; /* INT32 or INT64. An index of -1 adds nothing. */
  /* INT32 or INT64 [table_count * batch + 1]. Bag b of table t starts at offsets[t * batch + b]. */
  const genai_ops_tensor* offsets;
  /* [batch, the sum of the tables' dims], or with no pooling [indices, dim]; of any float type. */
  const genai_ops_tensor* y;
  const genai_ops_tensor* per_sample_weights; /* Optional: one float for each index. */
  const genai_ops_tensor* fault_count; /* Optional: one INT64, for how many were out of range. */
  int32_t pooling;                     /* A genai_ops_pooling. */
  int32_t bounds_check;                /* A genai_ops_bounds_check. */
  /* Of GENAI_OPS_ROWS_FP8. If both are 0, they are 4 and 7. */
  int32_t fp8_exponent_bits, fp8_exponent_bias;
} genai_ops_tbe_args;

GENAI_OPS_API genai_ops_status genai_ops_tbe(const genai_ops_context* context,
                                             const genai_ops_launch* launch,
                                             const genai_ops_tbe_args* args);

#ifdef __cplusplus
}
#endif

#endif
