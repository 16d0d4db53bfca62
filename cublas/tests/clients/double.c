// A test double of cuBLAS, or with -DLT of cuBLASLt. It computes nothing, and prints each GEMM that reaches it.
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

#include "cublas_subset.h"

#ifdef LT

size_t cublasLtGetVersion(void) { return VERSION * 10000; }

int cublasLtMatmul(void* handle, void* compute_desc, const void* alpha, const void* a, void* a_desc, const void* b,
                   void* b_desc, const void* beta, const void* c, void* c_desc, void* d, void* d_desc, const void* algo,
                   void* workspace, size_t workspace_bytes, void* stream) {
  printf("%d: LtMatmul\n", VERSION);
  return CUBLAS_STATUS_SUCCESS;
}

#else

struct cublasContext {
  int version;
  void* stream;
};

static int check_handle(cublasHandle_t handle) {
  if (handle && handle->version != VERSION) abort();
  return handle ? CUBLAS_STATUS_SUCCESS : CUBLAS_STATUS_NOT_INITIALIZED;
}

static int get_zero(cublasHandle_t handle, int* value) {
  *value = 0;
  return check_handle(handle);
}

int cublasCreate_v2(cublasHandle_t* handle) {
  *handle = calloc(1, sizeof(**handle));
  (*handle)->version = VERSION;
  return CUBLAS_STATUS_SUCCESS;
}

int cublasDestroy_v2(cublasHandle_t handle) {
  const int status = check_handle(handle);
  free(handle);
  return status;
}

int cublasGetVersion_v2(cublasHandle_t handle, int* version) {
  *version = VERSION * 10000;
  return CUBLAS_STATUS_SUCCESS;
}

int cublasSetStream_v2(cublasHandle_t handle, void* stream) {
  if (handle) handle->stream = stream;
  return check_handle(handle);
}

int cublasGetStream_v2(cublasHandle_t handle, void** stream) {
  if (handle) *stream = handle->stream;
  return check_handle(handle);
}

int cublasSetWorkspace_v2(cublasHandle_t handle, void* workspace, size_t bytes) { return check_handle(handle); }
int cublasGetPointerMode_v2(cublasHandle_t handle, int* mode) { return get_zero(handle, mode); }
int cublasGetMathMode(cublasHandle_t handle, int* mode) { return get_zero(handle, mode); }
int cublasGetSmCountTarget(cublasHandle_t handle, int* count) { return get_zero(handle, count); }

int cublasSgemm_v2(cublasHandle_t handle, int transa, int transb, int m, int n, int k, const float* alpha,
                   const float* a, int lda, const float* b, int ldb, const float* beta, float* c, int ldc) {
  if (check_handle(handle)) return CUBLAS_STATUS_NOT_INITIALIZED;
  printf("%d: Sgemm\n", VERSION);
  return lda < m ? CUBLAS_STATUS_INVALID_VALUE : CUBLAS_STATUS_SUCCESS;
}

int cublasGemmEx(cublasHandle_t handle, int transa, int transb, int m, int n, int k, const void* alpha, const void* a,
                 int a_type, int lda, const void* b, int b_type, int ldb, const void* beta, void* c, int c_type,
                 int ldc, int compute_type, int algo) {
  printf("%d: GemmEx %d %d %d %d %d %d %d %d %d %d %d %d %d %d %d %d %d %d\n", VERSION, transa, transb, m, n, k,
         (int)(intptr_t)alpha, (int)(intptr_t)a, a_type, lda, (int)(intptr_t)b, b_type, ldb, (int)(intptr_t)beta,
         (int)(intptr_t)c, c_type, ldc, compute_type, algo);
  return check_handle(handle);
}

// Like the real library, it calls cuBLASLt through the dynamic linker.
int cublasStrsm_v2(cublasHandle_t handle, int side, int uplo, int trans, int diag, int m, int n, const float* alpha,
                   const float* a, int lda, float* b, int ldb) {
  return cublasLtMatmul(handle, NULL, alpha, a, NULL, b, NULL, alpha, b, NULL, b, NULL, NULL, NULL, 0, handle->stream);
}

#endif
