/* gemm-bi: deterministic, batch-invariant matrix products on NVIDIA GPUs.
 *
 * D = act(alpha * A * B + beta * C + bias), where A is m by k and B is k by n. A row of D has the same bits whatever
 * batch it is in.
 *
 * Any thread may call any function, but only one at a time may use a list. A call that fails has written nothing,
 * unless its status is GEMM_BI_CUDA_ERROR. Work is queued on the caller's stream, in the thread's current context if
 * that is on the device, else in the device's primary one. The current device and context are left as they were.
 *
 * A struct that starts with `size` can grow in later releases, whose libraries give the new fields their defaults. So a
 * compiled program keeps working with a newer library. The other structs never change. */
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
  GEMM_BI_INTERNAL_ERROR,
  GEMM_BI_DRIVER_TOO_OLD,
  GEMM_BI_TUNING_CACHE_ERROR /* The file is inaccessible, corrupt, stale, or for another GPU. */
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

typedef enum gemm_bi_weight_code {
  GEMM_BI_CODE_NONE, /* Dense weights. */
  GEMM_BI_CODE_INT4,
  GEMM_BI_CODE_INT4_WITH_ZERO_POINTS,
  GEMM_BI_CODE_E2M1,
  GEMM_BI_CODE_INT8,
  GEMM_BI_CODE_E4M3
} gemm_bi_weight_code;

typedef struct gemm_bi_weight_format {
  size_t group_size; /* 16, 32, 64 or 128. */
  gemm_bi_weight_code code;
  int has_act_order;
  int has_global_scale; /* If so, alpha is multiplied by it and rounded to f32. */
} gemm_bi_weight_format;

/* A batch of quantized matrices, from gemm_bi_pack_weights. They are absent if their code is GEMM_BI_CODE_NONE. The
 * order of the bytes can change with any release, so do not store them. */
typedef struct gemm_bi_packed_weights {
  const void* data;
  gemm_bi_weight_format format;
  gemm_bi_type type; /* Of the activations: bf16 or f16. */
  gemm_bi_order
      order; /* As an operand, a row-major matrix is outputs by inputs. A column-major one is its transpose. */
  size_t outputs, inputs, batch;
} gemm_bi_packed_weights;

/* A batch of matrices from gemm_bi_slice_weights, for GEMM_BI_MATH_FIXED_POINT. They are absent if their type is
 * GEMM_BI_NONE. The order of the bytes can change with any release, so do not store them. */
typedef struct gemm_bi_sliced_weights {
  const void* data;
  gemm_bi_type type;   /* Of the matrices before slicing. */
  gemm_bi_order order; /* As for packed weights. A GEMM must sum over their inputs. */
  size_t outputs, inputs, batch;
  size_t segment; /* That of every GEMM on them. */
} gemm_bi_sliced_weights;

/* Locates the matrices of a batch that one stride does not describe. With all fields 0, the batch is strided. */
typedef struct gemm_bi_addressing {
  /* If outer_count is not 0, there are that many batches of the matrix's layout, outer_stride elements apart. GEMM i
   * takes matrix i % batch of batch i / batch. */
  size_t outer_count, outer_stride;
  /* If not 0, the matrix's data is a device array of `batch` pointers, each a multiple of this many bytes. It is a
   * power of two, and 16 allows the fastest kernels. */
  size_t pointer_alignment;
} gemm_bi_addressing;

/* What a call reads and writes. Nothing that it writes may overlap anything else, except that c may be d itself. */
typedef struct gemm_bi_operands {
  size_t size;
  gemm_bi_matrix a, b, d;
  double alpha, beta;
  gemm_bi_matrix c;                              /* Of d's type. Needed, and read, only if beta is not 0. */
  gemm_bi_matrix bias;                           /* 1 by n, or m by 1. */
  gemm_bi_matrix pre_activation;                 /* Written, like d. */
  gemm_bi_matrix offsets;                        /* A row of i32: where each group ends. */
  gemm_bi_matrix row_scales, column_scales;      /* Of f32: m and n of them, or one. For fp8 and integers. */
  gemm_bi_matrix a_block_scales, b_block_scales; /* Of f32: one for each 1 by 128, and each 128 by 128. For fp8. */
  gemm_bi_matrix a_pieces, b_pieces;             /* From gemm_bi_split. */
  gemm_bi_packed_weights b_weights;              /* In place of b, which is then absent. */
  gemm_bi_sliced_weights b_sliced;               /* Likewise. */
  /* The rest needs an indirect descriptor. */
  gemm_bi_addressing a_addressing, b_addressing, c_addressing, d_addressing;
  gemm_bi_matrix device_alpha, device_beta; /* 1 by 1 floats, in place of alpha and beta. */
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
  GEMM_BI_MATH_OR_AND,
  GEMM_BI_MATH_FIXED_POINT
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
  gemm_bi_weight_format weight_format; /* That of b_weights, whose order is b_order. */
  int indirect; /* Allows addressing and device scalars, for floats of 16 bits or more. It needs its workspace. */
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
/* A plan that needs no GPU, and cannot run, for a typical card of an architecture: 80, 86, 89, 90, 100 or 120. */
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

/* ---- One call, as in BLAS ---- */

/* C = alpha * op(A) * op(B) + beta * C, where op(A) is m by k and op(B) is k by n, with the arguments of cblas_sgemm. A
 * and B have `input_type`, whose default mode it uses. It takes scratch from a stream-ordered pool. */
gemm_bi_status gemm_bi_gemm(int device, gemm_bi_order order, int transpose_a, int transpose_b, size_t m, size_t n,
                            size_t k, double alpha, const void* a, size_t lda, const void* b, size_t ldb, double beta,
                            void* c, size_t ldc, gemm_bi_type input_type, gemm_bi_type output_type,
                            gemm_bi_stream stream);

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

/* Returns the pool's free memory above max_bytes to the driver. A call's scratch is free once its stream has been
 * synchronized. Without this call, the pool keeps 256 MiB. `reserved_bytes` may be NULL; it gets what the pool holds.
 */
gemm_bi_status gemm_bi_trim_scratch(int device, size_t max_bytes, size_t* reserved_bytes);

/* ---- MLP epilogues ---- */

/* These are rounded once, and write a row-major d. Beside the matrices named here, they take only offsets. */
typedef enum gemm_bi_mlp_epilogue {
  GEMM_BI_GATE,                /* D = act(A * B) * (A * Bu), element by element. A pre_activation has 2n columns. */
  GEMM_BI_ACTIVATION_GRADIENT, /* D = (A * B) * act'(Z), element by element. */
  GEMM_BI_GATE_GRADIENT        /* D is the gradient of a gate's pre-activation Z. Both have 2n columns. */
} gemm_bi_mlp_epilogue;

/* A gated layer on X, Wg and Y, with Wu in `up`. If `up` is NULL, the first half of b's outputs is Wg and the second is
 * Wu. It takes any scratch from a stream-ordered pool. */
gemm_bi_status gemm_bi_forward_gated(const gemm_bi_linear* linear, const gemm_bi_operands* operands,
                                     const gemm_bi_matrix* up, gemm_bi_stream stream);
/* gemm_bi_backward_dx on dY, W and dZ, continued through the `activation` that made X of `z`. If `z` has twice X's
 * columns, it is a gated layer's pre-activation. */
gemm_bi_status gemm_bi_backward_dz(const gemm_bi_linear* linear, const gemm_bi_operands* operands,
                                   gemm_bi_activation activation, const gemm_bi_matrix* z, gemm_bi_stream stream);
/* Computes the same bits on the CPU, from and to host memory. b is k by n, and `up_or_z` is Bu or Z. */
gemm_bi_status gemm_bi_mlp_reference(int architecture, const gemm_bi_descriptor* descriptor,
                                     gemm_bi_mlp_epilogue epilogue, const gemm_bi_operands* operands,
                                     const gemm_bi_matrix* up_or_z);
/* The fingerprint of those numerics. It needs no GPU. */
gemm_bi_status gemm_bi_mlp_fingerprint(int architecture, const gemm_bi_descriptor* descriptor,
                                       gemm_bi_mlp_epilogue epilogue, uint64_t* fingerprint);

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

/* ---- Weights that are sliced once ---- */

/* Describes the slices of a matrix of outputs by inputs, but for their data, which needs `bytes` bytes at a multiple of
 * 16. */
gemm_bi_status gemm_bi_sliced_weights_query(const gemm_bi_matrix* matrix, size_t segment,
                                            gemm_bi_sliced_weights* weights, size_t* bytes);
/* Queues the slicing. A GEMM on `weights` has the bits of the GEMM on `matrix`. */
gemm_bi_status gemm_bi_slice_weights(int device, const gemm_bi_matrix* matrix, const gemm_bi_sliced_weights* weights,
                                     gemm_bi_stream stream);

/* ---- Quantized weights ---- */

/* For N outputs, K inputs and G groups along K. Quotients round up. Scales are f32, f16 or bf16 unless stated. */
typedef enum gemm_bi_checkpoint_format {
  GEMM_BI_CHECKPOINT_GPTQ,    /* Codes i32 [K/8, N], scales [G, N], and zero points i32 [G, N/8], each less 1. */
  GEMM_BI_CHECKPOINT_GPTQ_V2, /* The same, with the zero points themselves. */
  GEMM_BI_CHECKPOINT_AWQ,     /* Codes i32 [K, N/8], scales [G, N], and zero points i32 [G, N/8]. */
  /* Codes i32 [N, K/8], scales [N, G], and zero points i32 [N/8, G]. */
  GEMM_BI_CHECKPOINT_COMPRESSED_TENSORS,
  GEMM_BI_CHECKPOINT_COMPRESSED_TENSORS_INT8, /* Codes i32 [N, K/4], and scales [N, G]. */
  GEMM_BI_CHECKPOINT_INT8,                    /* Codes s8 [N, K], and scales [1, 1], [N, G] or [N/128, K/128]. */
  GEMM_BI_CHECKPOINT_E4M3,                    /* Codes e4m3 [N, K], and scales likewise. */
  GEMM_BI_CHECKPOINT_MXFP4,                   /* Codes u8 [N, K/2], and scales u8 [N, K/32]. */
  GEMM_BI_CHECKPOINT_NVFP4                    /* Codes u8 [N, K/2], scales e4m3 [N, K/16], and a global scale. */
} gemm_bi_checkpoint_format;

/* One layer's tensors as a checkpoint stores them. For experts, the codes are a batch. */
typedef struct gemm_bi_checkpoint {
  size_t size;
  gemm_bi_checkpoint_format format;
  int has_inverse_global_scale; /* As in compressed-tensors. */
  size_t inputs;                /* K if the codes are padded, or else 0. */
  size_t group_size;            /* Needed if the last group is shorter, and otherwise may be 0. */
  gemm_bi_matrix codes, scales;
  /* The rest is optional. */
  gemm_bi_matrix zero_points;
  gemm_bi_matrix group_indices; /* For act-order: i32 [1, K]. They are clamped to the groups that exist. */
  gemm_bi_matrix global_scale;  /* f32 [1, 1]. */
} gemm_bi_checkpoint;

/* Sets every matrix to absent, and the other fields to 0. */
gemm_bi_status gemm_bi_checkpoint_init(gemm_bi_checkpoint* checkpoint, size_t size, gemm_bi_checkpoint_format format);
/* Describes its row-major packed weights for activations of `type`, but for their data, which needs `bytes` bytes at a
 * multiple of 16. It reads no tensor, and needs no GPU. */
gemm_bi_status gemm_bi_checkpoint_query(const gemm_bi_checkpoint* checkpoint, gemm_bi_type type,
                                        gemm_bi_packed_weights* weights, size_t* bytes);
/* Queues the packing. A GEMM on `weights` has the bits of the dense GEMM on the result of gemm_bi_dequantize. */
gemm_bi_status gemm_bi_pack_weights(int device, const gemm_bi_checkpoint* checkpoint,
                                    const gemm_bi_packed_weights* weights, gemm_bi_stream stream);
/* `matrix` is outputs by inputs, in either order. It does not include the global scale. */
gemm_bi_status gemm_bi_dequantize(int device, const gemm_bi_packed_weights* weights, const gemm_bi_matrix* matrix,
                                  gemm_bi_stream stream);
/* Computes the same bits on the CPU, from and to host memory. They are the b of a dense gemm_bi_reference. */
gemm_bi_status gemm_bi_dequantize_reference(const gemm_bi_checkpoint* checkpoint, const gemm_bi_matrix* matrix);

/* ---- Row reductions ---- */

typedef enum gemm_bi_reduction_kind {
  /* y has one column. */
  GEMM_BI_REDUCE_SUM,
  GEMM_BI_REDUCE_MEAN,
  GEMM_BI_REDUCE_L1_NORM,
  GEMM_BI_REDUCE_L2_NORM,
  GEMM_BI_REDUCE_VARIANCE,
  GEMM_BI_REDUCE_STANDARD_DEVIATION,
  GEMM_BI_REDUCE_LOG_SUM_EXP,
  /* y has the shape of x. */
  GEMM_BI_REDUCE_SOFTMAX,
  GEMM_BI_REDUCE_LOG_SOFTMAX,
  GEMM_BI_REDUCE_RMS_NORM,
  GEMM_BI_REDUCE_LAYER_NORM
} gemm_bi_reduction_kind;

/* A function of each row of x, with the same bits on every GPU and the CPU. x is bf16, f16, f32 or f64; y, weight and
 * bias have its type or its accumulator's. Nothing that the call writes may overlap anything else. */
typedef struct gemm_bi_reduction {
  size_t size;
  gemm_bi_reduction_kind kind;
  double correction; /* The variance divides by the row length less this. */
  double epsilon;    /* Of the two normalizations. */
  gemm_bi_matrix x, y;
  /* The rest is optional, and for the two normalizations. */
  gemm_bi_matrix weight, bias;            /* One row. */
  gemm_bi_matrix mean, inverse_deviation; /* Written: one column, in the accumulator's type. */
} gemm_bi_reduction;

/* Sets correction to 1, epsilon to 1e-5, and every matrix to absent. */
gemm_bi_status gemm_bi_reduction_init(gemm_bi_reduction* reduction, size_t size, gemm_bi_reduction_kind kind);
/* The bytes of workspace that it needs, often 0, and the fingerprint of its numerics. It needs no GPU. */
gemm_bi_status gemm_bi_reduction_query(const gemm_bi_reduction* reduction, size_t* workspace_size,
                                       uint64_t* fingerprint);
/* Queues it. If `workspace` is NULL, the call takes what it needs from a stream-ordered pool. */
gemm_bi_status gemm_bi_reduce(int device, const gemm_bi_reduction* reduction, void* workspace, size_t workspace_bytes,
                              gemm_bi_stream stream);
/* Computes the same bits on the CPU, from and to host memory. */
gemm_bi_status gemm_bi_reduce_reference(const gemm_bi_reduction* reduction);

/* ---- Autotuning ---- */

/* Called at the start and after each token bucket. A nonzero result stops the tuning, and keeps the results so far. */
typedef int (*gemm_bi_progress_callback)(size_t completed_count, size_t total_count, void* user_data);

typedef struct gemm_bi_tune_options {
  size_t size;
  const char* cache_path; /* The file into which the results are merged, or NULL. */
  size_t min_tokens;      /* The smallest token count to cover. Each descriptor has its largest: m, or k for a dW. */
  double budget_seconds;  /* For each GEMM's whole range. */
  gemm_bi_progress_callback report_progress; /* May be NULL. */
  void* user_data;
  int tunes_backward; /* Whether the descriptors are forward passes whose dX and dW are tuned too. */
} gemm_bi_tune_options;

/* Sets min_tokens and budget_seconds to 1, and the rest to 0. */
gemm_bi_status gemm_bi_tune_options_init(gemm_bi_tune_options* options, size_t size);
/* Times the best schedules of each descriptor on the device, in its own memory. Later plans and layer calls use those
 * that were measurably faster. No result changes by a bit. It waits for `stream`, which must not be capturing.
 * `options` may be NULL. So may `improved_count`, which gets the number of token buckets that have a faster schedule.
 */
gemm_bi_status gemm_bi_tune(int device, const gemm_bi_descriptor* descriptors, size_t descriptor_count,
                            const gemm_bi_tune_options* options, size_t* improved_count, gemm_bi_stream stream);
/* Loads what gemm_bi_tune saved for this kind of GPU and this build of the library. On failure, it loads nothing.
 * `bucket_count` may be NULL. It gets the number of token buckets that the file covers. */
gemm_bi_status gemm_bi_load_tuning_cache(int device, const char* path, size_t* bucket_count);
/* Discards what this process has tuned or loaded for this kind of GPU. It changes no file. */
gemm_bi_status gemm_bi_unload_tuning_cache(int device);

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
