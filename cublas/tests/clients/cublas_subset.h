// The part of cuBLAS that the test programs use, so that they build without its headers. Enumerations are ints.
#pragma once

#include <stddef.h>

typedef struct cublasContext* cublasHandle_t;

enum { CUBLAS_STATUS_SUCCESS = 0, CUBLAS_STATUS_NOT_INITIALIZED = 1, CUBLAS_STATUS_INVALID_VALUE = 7 };
enum { CUBLAS_OP_N = 0, CUBLAS_OP_T = 1, CUBLAS_OP_C = 2 };
enum { CUDA_C_32F = 4, CUBLAS_COMPUTE_32F = 68, CUBLAS_GEMM_DEFAULT = -1 };

int cublasCreate_v2(cublasHandle_t* handle);
int cublasDestroy_v2(cublasHandle_t handle);
int cublasSetStream_v2(cublasHandle_t handle, void* stream);
int cublasSetWorkspace_v2(cublasHandle_t handle, void* workspace, size_t bytes);
int cublasSgemm_v2(cublasHandle_t handle, int transa, int transb, int m, int n, int k, const float* alpha,
                   const float* a, int lda, const float* b, int ldb, const float* beta, float* c, int ldc);
int cublasDgemm_v2(cublasHandle_t handle, int transa, int transb, int m, int n, int k, const double* alpha,
                   const double* a, int lda, const double* b, int ldb, const double* beta, double* c, int ldc);
int cublasSgemv_v2(cublasHandle_t handle, int trans, int m, int n, const float* alpha, const float* a, int lda,
                   const float* x, int incx, const float* beta, float* y, int incy);
int cublasDgemv_v2(cublasHandle_t handle, int trans, int m, int n, const double* alpha, const double* a, int lda,
                   const double* x, int incx, const double* beta, double* y, int incy);
int cublasGemmEx(cublasHandle_t handle, int transa, int transb, int m, int n, int k, const void* alpha, const void* a,
                 int a_type, int lda, const void* b, int b_type, int ldb, const void* beta, void* c, int c_type,
                 int ldc, int compute_type, int algo);
int cublasStrsm_v2(cublasHandle_t handle, int side, int uplo, int trans, int diag, int m, int n, const float* alpha,
                   const float* a, int lda, float* b, int ldb);
int cublasLtMatmul(void* handle, void* compute_desc, const void* alpha, const void* a, void* a_desc, const void* b,
                   void* b_desc, const void* beta, const void* c, void* c_desc, void* d, void* d_desc, const void* algo,
                   void* workspace, size_t workspace_bytes, void* stream);
