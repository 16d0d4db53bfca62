/* gemm-bi: deterministic, batch-invariant matrix products on NVIDIA GPUs.
 *
 * D = act(alpha * A * B + beta * C + bias), where A is m by k and B is k by n. A row of D has the same bits whatever
 * batch it is in.
 *
 * Any thread may call any function, but only one at a time may use a list. A call that fails has written nothing,
 * unless its status is GEMM_BI_CUDA_ERROR. Work is queued on the caller's stream, in the thread's current context if
 * that is on the device, else in the device's primary one. The current device and context are left as they were. */
#ifndef GEMM_BI_H
#define GEMM_BI_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* A cudaStream_t or CUstream. NULL is the legacy default stream. */
typedef struct CUstream_st* gemm_bi_stream;

typedef enum gemm_bi_status {
  GEMM_BI_OK,
  GEMM_BI_INVALID_ARGUMENT,
  GEMM_BI_TYPE_MISMATCH,
  GEMM_BI_UNSUPPORTED, /* Each setting is valid, but they do not go together. */
  GEMM_BI_WORKSPACE_TOO_SMALL,
  GEMM_BI_UNSUPPORTED_ARCHITECTURE,
  GEMM_BI_NO_GPU, /* No driver, or no device. */
  GEMM_BI_CUDA_ERROR,
  GEMM_BI_SELF_TEST_FAILED,
  GEMM_BI_INTERNAL_ERROR
} gemm_bi_status;

/* These two strings are static. */
const char* gemm_bi_version(void);
const char* gemm_bi_status_string(gemm_bi_status status);
/* The cause of this thread's last failure. It is valid until the thread's next one. */
const char* gemm_bi_last_error(void);

/* ---- Matrices ---- */

typedef enum gemm_bi_type {
  GEMM_BI_NONE,
  GEMM_BI_BF16,
  GEMM_BI_F16,
  GEMM_BI_F32,
  GEMM_BI_F64,
  GEMM_BI_I32,
  GEMM_BI_S8,
  GEMM_BI_U8,
  GEMM_BI_S4, /* Two to a byte, the first in the low half. */
  GEMM_BI_U4,
  GEMM_BI_B1, /* Eight to a byte, the first in the lowest bit. */
  GEMM_BI_E4M3,
  GEMM_BI_E5M2,
  GEMM_BI_BOOL /* A byte that is true unless it is 0. */
} gemm_bi_type;

typedef enum gemm_bi_order { GEMM_BI_ROW_MAJOR, GEMM_BI_COL_MAJOR } gemm_bi_order;

/* A matrix, or a batch of them, at any alignment. It is absent if its type is GEMM_BI_NONE. The strides count elements,
 * or bytes for nibbles and bits. An input's may be 0, and an input with a batch of 1 serves a whole batch. */
typedef struct gemm_bi_matrix {
  const void* data;
  gemm_bi_type type;
  gemm_bi_order order;
  size_t rows, cols, leading;
  size_t batch, batch_stride;
} gemm_bi_matrix;

/* One matrix with no gaps. */
gemm_bi_matrix gemm_bi_dense(const void* data, gemm_bi_type type, gemm_bi_order order, size_t rows, size_t cols);

/* What a call reads and writes. Nothing that it writes may overlap anything else, except that c may be d itself. */
typedef struct gemm_bi_operands {
  size_t size;
  gemm_bi_matrix a, b, d;
  double alpha, beta;
  gemm_bi_matrix c;                              /* Of d's type. Needed, and read, only if beta is not 0. */
  gemm_bi_matrix bias;                           /* 1 by n. */
  gemm_bi_matrix pre_activation;                 /* Written, like d. */
  gemm_bi_matrix offsets;                        /* A row of i32: where each group ends. */
  gemm_bi_matrix row_scales, column_scales;      /* Of f32: m and n of them, or one. For fp8 and integers. */
  gemm_bi_matrix a_block_scales, b_block_scales; /* Of f32: one for each 1 by 128, and each 128 by 128. For fp8. */
  gemm_bi_matrix a_pieces, b_pieces;             /* From gemm_bi_split. */
} gemm_bi_operands;

/* Each init function takes the sizeof its struct. This one sets alpha to 1, beta to 0, and every matrix to absent. */
gemm_bi_status gemm_bi_operands_init(gemm_bi_operands* operands, size_t size);

/* ---- Descriptors ---- */

typedef enum gemm_bi_math {
  GEMM_BI_MATH_DEFAULT, /* The input type's. */
  GEMM_BI_MATH_TENSOR_CORE,
  GEMM_BI_MATH_STRICT,
  GEMM_BI_MATH_TF32,
  GEMM_BI_MATH_WIDENED,
  GEMM_BI_MATH_EXACT,
  GEMM_BI_MATH_XOR,
  GEMM_BI_MATH_SPLIT,
  GEMM_BI_MATH_MIN_PLUS,
  GEMM_BI_MATH_MAX_PLUS,
  GEMM_BI_MATH_MAX_MIN,
  GEMM_BI_MATH_MIN_MAX,
  GEMM_BI_MATH_PLUS_MAX,
  GEMM_BI_MATH_OR_AND
} gemm_bi_math;

typedef enum gemm_bi_activation {
  GEMM_BI_IDENTITY,
  GEMM_BI_RELU,
  GEMM_BI_GELU, /* The erf form. */
  GEMM_BI_GELU_TANH,
  GEMM_BI_SILU
} gemm_bi_activation;

/* The extent that offsets cut into `batch` groups, if any. */
typedef enum gemm_bi_grouping { GEMM_BI_UNGROUPED, GEMM_BI_GROUPED_M, GEMM_BI_GROUPED_K } gemm_bi_grouping;

typedef struct gemm_bi_descriptor {
  size_t size;
  size_t m, n, k, batch;
  size_t segment; /* The K of one chain: a multiple of 128. It changes the bits. */
  gemm_bi_type a_type, b_type, d_type, bias_type;
  gemm_bi_order a_order, b_order, d_order;
  gemm_bi_math math;
  gemm_bi_activation activation;
  gemm_bi_grouping grouping;
  int block_scaled;
} gemm_bi_descriptor;

/* A linear layer with no bias: a row-major A and D, and a column-major B. D has the inputs' type, or f32 for fp8, or
 * i32 for bytes, nibbles and bits. */
gemm_bi_status gemm_bi_descriptor_init(gemm_bi_descriptor* descriptor, size_t size, size_t m, size_t n, size_t k,
                                       gemm_bi_type type);

/* Limits on the planner. None of them moves a bit. NULL stands for none. */
typedef struct gemm_bi_preference {
  size_t size;
  size_t max_workspace;
  uint32_t max_sms;     /* 0 for all. */
  int dependent_launch; /* Whether a kernel may start while the previous one drains. */
} gemm_bi_preference;

gemm_bi_status gemm_bi_preference_init(gemm_bi_preference* preference, size_t size);

/* ---- Plans ---- */

/* A product of one shape. It owns no device memory. */
typedef struct gemm_bi_plan gemm_bi_plan;

/* `like` may be NULL. If not, the workspace will also cover repacking an a and b that are as awkward as its own. */
gemm_bi_status gemm_bi_plan_create(int device, const gemm_bi_descriptor* descriptor,
                                   const gemm_bi_preference* preference, const gemm_bi_operands* like,
                                   gemm_bi_plan** plan);
/* A plan that needs no GPU, and cannot run, for a typical card of an architecture: 80, 86, 89 or 90. */
gemm_bi_status gemm_bi_plan_create_offline(int architecture, const gemm_bi_descriptor* descriptor,
                                           const gemm_bi_preference* preference, const gemm_bi_operands* like,
                                           gemm_bi_plan** plan);
/* Its queued work is not affected. NULL is allowed. */
void gemm_bi_plan_destroy(gemm_bi_plan* plan);

typedef struct gemm_bi_plan_info {
  size_t size;
  size_t workspace_size;  /* The bytes with which it runs fastest. Often 0. */
  size_t workspace_bound; /* Enough for every smaller m too. */
  const char* sku;        /* Its types, kernel and tile, for logs. Valid while the plan lives. */
  /* The guarantee. */
  uint64_t fingerprint; /* Plans with equal ones give equal bits for equal inputs. */
  gemm_bi_math math;    /* As this GPU runs it. */
  gemm_bi_type accumulator;
  uint32_t input_precision;
  int same_bits_everywhere; /* If not, they hold within one generation of GPUs. */
  int modelled;             /* Whether gemm_bi_reference gives these bits, and the error bound holds. */
  /* With S = |alpha| * sum |a * b| + |beta * c| + |bias|, an element's error is at most
   * of_magnitudes * S + of_result * |the exact result| + underflow * (1 + |alpha|). */
  double of_magnitudes, of_result, underflow;
} gemm_bi_plan_info;

gemm_bi_status gemm_bi_plan_query(const gemm_bi_plan* plan, gemm_bi_plan_info* info, size_t size);

/* Queues the product. It neither allocates nor waits, and can be captured. `workspace` is NULL, or at least
 * workspace_size bytes at a multiple of 256. It buys speed, and never changes a bit. */
gemm_bi_status gemm_bi_run(const gemm_bi_plan* plan, const gemm_bi_operands* operands, void* workspace,
                           size_t workspace_bytes, gemm_bi_stream stream);
/* Makes the checks of gemm_bi_run, and touches no operand. */
gemm_bi_status gemm_bi_can_run(const gemm_bi_plan* plan, const gemm_bi_operands* operands, void* workspace,
                               size_t workspace_bytes);

/* For a K that is sharded at segment boundaries. The first writes each segment's sums to d, which is row-major in the
 * accumulator's type, with m rows for each segment. The second takes all shards' sums, in the order of K, as its a. */
gemm_bi_status gemm_bi_run_partials(const gemm_bi_plan* plan, const gemm_bi_operands* operands, void* workspace,
                                    size_t workspace_bytes, gemm_bi_stream stream);
gemm_bi_status gemm_bi_fold(const gemm_bi_plan* plan, const gemm_bi_operands* operands, gemm_bi_stream stream);

/* ---- Linear layers ---- */

typedef enum gemm_bi_weight_layout { GEMM_BI_OUT_IN, GEMM_BI_IN_OUT } gemm_bi_weight_layout;

typedef struct gemm_bi_linear {
  size_t size;
  int device;
  gemm_bi_weight_layout weights;
  gemm_bi_math math;
  gemm_bi_activation activation;
  size_t segment;       /* Of the forward pass and dX. */
  size_t token_segment; /* Of dW and the bias gradient. */
  const gemm_bi_preference* preference;
} gemm_bi_linear;

gemm_bi_status gemm_bi_linear_init(gemm_bi_linear* linear, size_t size, int device);

/* Each plans itself from its operands, and takes scratch from a stream-ordered pool. With offsets, the layer is a
 * mixture of experts. The comments name a, b and d. Block scales are refused for dW and db. */
gemm_bi_status gemm_bi_forward(const gemm_bi_linear* linear, const gemm_bi_operands* operands, /* X, W, Y */
                               gemm_bi_stream stream);
gemm_bi_status gemm_bi_backward_dx(const gemm_bi_linear* linear, const gemm_bi_operands* operands, /* dY, W, dX */
                                   gemm_bi_stream stream);
gemm_bi_status gemm_bi_backward_dw(const gemm_bi_linear* linear, const gemm_bi_operands* operands, /* dY, X, dW */
                                   gemm_bi_stream stream);
gemm_bi_status gemm_bi_backward_bias(const gemm_bi_linear* linear, const gemm_bi_operands* operands, /* dY, none, db */
                                     gemm_bi_stream stream);

/* ---- Lists ---- */

/* Float products whose descriptors differ only in m, n and k, for one launch. */
typedef struct gemm_bi_list gemm_bi_list;

/* It allocates and waits. The operands' memory must stay valid for every run. */
gemm_bi_status gemm_bi_list_create(int device, size_t count, const gemm_bi_descriptor* descriptors,
                                   const gemm_bi_operands* operands, const gemm_bi_preference* preference,
                                   gemm_bi_list** list);
gemm_bi_status gemm_bi_list_run(gemm_bi_list* list, gemm_bi_stream stream);
/* Its runs must have finished, and graphs that captured one are not to be launched again. NULL is allowed. */
void gemm_bi_list_destroy(gemm_bi_list* list);

/* ---- Weights that are split once ---- */

/* Describes an f32 matrix's pieces, but for their data, which needs `bytes` bytes at a multiple of 16. */
gemm_bi_status gemm_bi_pieces_of(const gemm_bi_matrix* matrix, gemm_bi_matrix* pieces, size_t* bytes);
gemm_bi_status gemm_bi_split(int device, const gemm_bi_matrix* matrix, const gemm_bi_matrix* pieces,
                             gemm_bi_stream stream);

/* ---- Proof ---- */

/* Computes on the CPU, from and to host memory, the bits that a GPU of this architecture gives. */
gemm_bi_status gemm_bi_reference(int architecture, const gemm_bi_descriptor* descriptor,
                                 const gemm_bi_operands* operands);
/* Checks, in about a second, that the device reproduces the reference in each mode. `unmodelled` may be NULL. It gets
 * the number of modes that have no model for this device, and whose kernels were only compared with each other. */
gemm_bi_status gemm_bi_self_test(int device, size_t* unmodelled);

#ifdef __cplusplus
}
#endif

#endif
