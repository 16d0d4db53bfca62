// Prints the status of calls that launch nothing through gemm-bi. With -DMAIN it is a program, and else a plugin.
#include <stdio.h>

#include "cublas_subset.h"

int run_client(void) {
  cublasHandle_t handle;
  if (cublasCreate_v2(&handle) || cublasSetStream_v2(handle, NULL) || cublasSetWorkspace_v2(handle, NULL, 0)) return 1;
  // The pointers are distinct numbers, which the double prints.
  for (int repetition = 0; repetition < 2; repetition++) {
    printf("complex: %d\n",
           cublasGemmEx(handle, CUBLAS_OP_T, CUBLAS_OP_N, 2, 3, 4, (void*)11, (void*)12, CUDA_C_32F, 5, (void*)13,
                        CUDA_C_32F, 6, (void*)14, (void*)15, CUDA_C_32F, 7, CUBLAS_COMPUTE_32F, CUBLAS_GEMM_DEFAULT));
  }
  const float one = 1;
  printf("invalid: %d\n", cublasSgemm_v2(handle, 0, 0, 2, 2, 2, &one, NULL, 1, NULL, 2, &one, NULL, 2));
  printf("empty: %d\n", cublasSgemm_v2(handle, 0, 0, 2, 0, 2, &one, NULL, 2, NULL, 2, &one, NULL, 2));
  printf("null handle: %d\n", cublasSgemm_v2(NULL, 0, 0, 2, 0, 2, &one, NULL, 2, NULL, 2, &one, NULL, 2));
  printf("internal: %d\n", cublasStrsm_v2(handle, 0, 0, 0, 0, 2, 2, &one, NULL, 2, NULL, 2));
  return cublasDestroy_v2(handle);
}

#ifdef MAIN
int main(void) { return run_client(); }
#endif
