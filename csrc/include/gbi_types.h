// Status codes, element types and kinds of arithmetic.
#ifndef GBI_TYPES_H
#define GBI_TYPES_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

// Zero, or a cudaError_t.
typedef int32_t gbi_status;

// Grouped by size; common/dtype.cuh compares these values. Kernels read an operand of the last three types as bytes,
// and count its K in bytes.
typedef enum gbi_type {
  GBI_I32,
  GBI_F32,
  GBI_BF16,
  GBI_F16,
  GBI_F64,
  GBI_E4M3,
  GBI_E5M2,
  GBI_S8,
  GBI_U8,
  GBI_BOOL,
  GBI_S4,
  GBI_U4,
  GBI_B1
} gbi_type;

enum gbi_type_limits { GBI_TYPE_COUNT = GBI_B1 + 1 };

// One step of a kernel's K reduction. GBI_TENSOR covers bf16, f16 and tf32; GBI_FMA_32 covers f32, bf16 and f16.
// A semiring's arithmetic is named for its accumulator type. The last three are quantized: they read only K-major
// bytes, and their epilogue has scales.
typedef enum gbi_arithmetic {
  GBI_TENSOR,
  GBI_FMA_32,
  GBI_FMA_64,
  GBI_SPLIT,
  GBI_SEMIRING_F32,
  GBI_SEMIRING_F64,
  GBI_SEMIRING_I32,
  GBI_INTEGER,
  GBI_NATIVE_FP8,
  GBI_WIDENED_FP8
} gbi_arithmetic;

#endif
