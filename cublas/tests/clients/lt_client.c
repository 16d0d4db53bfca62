// Built with cuBLASLt's own headers and library, and run in strict mode. No call launches a kernel or reaches
// cuBLASLt's matmul, so it needs no GPU and no real handle.
#include <assert.h>
#include <cublasLt.h>

static cublasStatus_t run_matmul(float beta, cublasLtEpilogue_t epilogue, int64_t lda) {
  cublasLtMatmulDescOpaque_t matmul;
  cublasLtMatrixLayoutOpaque_t a, b, d;
  assert(!cublasLtMatmulDescInit(&matmul, CUBLAS_COMPUTE_32F, CUDA_R_32F));
  assert(!cublasLtMatmulDescSetAttribute(&matmul, CUBLASLT_MATMUL_DESC_EPILOGUE, &epilogue, sizeof(epilogue)));
  assert(!cublasLtMatrixLayoutInit(&a, CUDA_R_16BF, 8, 16, lda));
  assert(!cublasLtMatrixLayoutInit(&b, CUDA_R_16BF, 16, 4, 16));
  assert(!cublasLtMatrixLayoutInit(&d, CUDA_R_32F, 8, 4, 8));
  const float alpha = 0;
  return cublasLtMatmul((cublasLtHandle_t)&matmul, &matmul, &alpha, NULL, &a, NULL, &b, &beta, NULL, &d, NULL, &d, NULL,
                        NULL, 0, NULL);
}

int main(void) {
  // With alpha = 0 and beta = 1, D stays as it is.
  assert(run_matmul(1, CUBLASLT_EPILOGUE_DEFAULT, 8) == CUBLAS_STATUS_SUCCESS);
  assert(run_matmul(0, CUBLASLT_EPILOGUE_DEFAULT, 8) == CUBLAS_STATUS_INVALID_VALUE);
  assert(run_matmul(1, CUBLASLT_EPILOGUE_DEFAULT, 7) == CUBLAS_STATUS_INVALID_VALUE);
  assert(run_matmul(1, CUBLASLT_EPILOGUE_DGELU, 8) == CUBLAS_STATUS_NOT_SUPPORTED);
  return 0;
}
