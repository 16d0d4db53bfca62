// Fortran's SGEMM, DGEMM, SGEMV and DGEMV over cuBLAS, for Netlib's testers. Every operand is copied to the device and
// back, so that the testers also see a write to an input or to padding.
#include <cuda_runtime_api.h>
#include <stdio.h>
#include <stdlib.h>

#include "cublas_subset.h"

// The testers define it. The last parameter is the length of `routine`.
void xerbla_(const char* routine, const int* parameter_index, size_t length);

// The testers' matrices are at most 65 x 65.
enum { MAX_OPERAND_BYTES = 1 << 20 };

typedef struct {
  void* host;
  size_t bytes;
  void* device;
} Operand;

static void check_status(const char* operation, int status) {
  if (status == 0) return;
  fprintf(stderr, "%s failed with status %d\n", operation, status);
  exit(1);
}

static cublasHandle_t get_handle(void) {
  static cublasHandle_t handle;
  if (!handle) check_status("cublasCreate", cublasCreate_v2(&handle));
  return handle;
}

static int parse_operation(const char* name) {
  switch (*name | 0x20) {
    case 'n':
      return CUBLAS_OP_N;
    case 't':
      return CUBLAS_OP_T;
    case 'c':
      return CUBLAS_OP_C;
    default:
      return -1;
  }
}

// Copies a column-major matrix to device buffer `index`, unless its extents are invalid.
static Operand upload_matrix(int index, void* host, int rows, int cols, int leading, size_t element_size) {
  static void* buffers[3];
  if (rows <= 0 || cols <= 0 || leading < rows) return (Operand){host, 0, NULL};
  if (!buffers[index]) check_status("cudaMalloc", cudaMalloc(&buffers[index], MAX_OPERAND_BYTES));
  const size_t bytes = ((size_t)leading * (cols - 1) + rows) * element_size;
  check_status("cudaMemcpy", cudaMemcpy(buffers[index], host, bytes, cudaMemcpyHostToDevice));
  return (Operand){host, bytes, buffers[index]};
}

// cuBLAS's status decides whether the call is an error, but does not name the parameter. `invalid_index` does.
static void finish_call(const char* routine, int status, int invalid_index, const Operand operands[3]) {
  for (const Operand* operand = operands; operand < operands + 3; operand++) {
    if (!operand->device) continue;
    check_status("cudaMemcpy", cudaMemcpy(operand->host, operand->device, operand->bytes, cudaMemcpyDeviceToHost));
  }
  if (status == CUBLAS_STATUS_INVALID_VALUE) {
    xerbla_(routine, &invalid_index, 6);
  } else {
    check_status(routine, status);
  }
}

// Returns the 1-based index of the first parameter that is marked invalid, or 0.
static int find_invalid_parameter(const int is_invalid[14]) {
  for (int index = 1; index < 14; index++) {
    if (is_invalid[index]) return index;
  }
  return 0;
}

static int is_leading_invalid(int leading, int rows) { return leading < rows || leading < 1; }

#define DEFINE_GEMM(name, routine, cublas_function, T)                                                                \
  void name(const char* transa, const char* transb, const int* m, const int* n, const int* k, const T* alpha, T* a,   \
            const int* lda, T* b, const int* ldb, const T* beta, T* c, const int* ldc) {                              \
    const int a_operation = parse_operation(transa), b_operation = parse_operation(transb);                           \
    const int a_rows = a_operation ? *k : *m, b_rows = b_operation ? *n : *k;                                         \
    const Operand operands[3] = {upload_matrix(0, a, a_rows, a_operation ? *m : *k, *lda, sizeof(T)),                 \
                                 upload_matrix(1, b, b_rows, b_operation ? *k : *n, *ldb, sizeof(T)),                 \
                                 upload_matrix(2, c, *m, *n, *ldc, sizeof(T))};                                       \
    const int status = cublas_function(get_handle(), a_operation, b_operation, *m, *n, *k, alpha, operands[0].device, \
                                       *lda, operands[1].device, *ldb, beta, operands[2].device, *ldc);               \
    const int is_invalid[14] = {[1] = a_operation < 0,                                                                \
                                [2] = b_operation < 0,                                                                \
                                [3] = *m < 0,                                                                         \
                                [4] = *n < 0,                                                                         \
                                [5] = *k < 0,                                                                         \
                                [8] = is_leading_invalid(*lda, a_rows),                                               \
                                [10] = is_leading_invalid(*ldb, b_rows),                                              \
                                [13] = is_leading_invalid(*ldc, *m)};                                                 \
    finish_call(routine, status, find_invalid_parameter(is_invalid), operands);                                       \
  }

#define DEFINE_GEMV(name, routine, cublas_function, T)                                                   \
  void name(const char* trans, const int* m, const int* n, const T* alpha, T* a, const int* lda, T* x,   \
            const int* incx, const T* beta, T* y, const int* incy) {                                     \
    const int operation = parse_operation(trans);                                                        \
    const Operand operands[3] = {upload_matrix(0, a, *m, *n, *lda, sizeof(T)),                           \
                                 upload_matrix(1, x, 1, operation ? *m : *n, abs(*incx), sizeof(T)),     \
                                 upload_matrix(2, y, 1, operation ? *n : *m, abs(*incy), sizeof(T))};    \
    const int status = cublas_function(get_handle(), operation, *m, *n, alpha, operands[0].device, *lda, \
                                       operands[1].device, *incx, beta, operands[2].device, *incy);      \
    const int is_invalid[14] = {                                                                         \
        [1] = operation < 0, [2] = *m < 0,     [3] = *n < 0, [6] = is_leading_invalid(*lda, *m),         \
        [8] = *incx == 0,    [11] = *incy == 0};                                                         \
    finish_call(routine, status, find_invalid_parameter(is_invalid), operands);                          \
  }

DEFINE_GEMM(sgemm_, "SGEMM ", cublasSgemm_v2, float)
DEFINE_GEMM(dgemm_, "DGEMM ", cublasDgemm_v2, double)
DEFINE_GEMV(sgemv_, "SGEMV ", cublasSgemv_v2, float)
DEFINE_GEMV(dgemv_, "DGEMV ", cublasDgemv_v2, double)
