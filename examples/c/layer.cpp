// Runs a layer at several batch sizes, on memory and a stream from the program's own CUDA runtime.
#include <cuda_runtime_api.h>
#include <gemm_bi.h>

#include <cstdio>
#include <cstdlib>
#include <vector>

#include "inputs.h"

namespace {

constexpr size_t kMaxRows = 2048;

void fail(const char* cause) {
  std::fprintf(stderr, "%s\n", cause);
  std::exit(1);
}

void check(gemm_bi_status status) {
  if (status != GEMM_BI_OK) fail(gemm_bi_last_error());
}

void check(cudaError_t status) {
  if (status != cudaSuccess) fail(cudaGetErrorString(status));
}

void* upload(size_t count, uint32_t seed) {
  std::vector<uint16_t> values(count);
  fill(values.data(), count, seed);
  void* data;
  check(cudaMalloc(&data, count * sizeof(uint16_t)));
  check(cudaMemcpy(data, values.data(), count * sizeof(uint16_t), cudaMemcpyHostToDevice));
  return data;
}

}  // namespace

int main() {
  gemm_bi_linear layer;
  gemm_bi_operands operands;
  check(gemm_bi_linear_init(&layer, sizeof layer, 0));
  check(gemm_bi_operands_init(&operands, sizeof operands));
  if (int count = 0; cudaGetDeviceCount(&count) != cudaSuccess) {
    std::printf("gemm-bi %s: the layer was skipped, since there is no GPU\n", gemm_bi_version());
    return 0;
  }

  cudaStream_t stream;
  check(cudaStreamCreate(&stream));
  void *x = upload(kMaxRows * INPUTS, 0), *w = upload(OUTPUTS * INPUTS, WEIGHTS_SEED),
       *y = upload(kMaxRows * OUTPUTS, 0);
  for (const size_t rows : {size_t{1}, size_t{17}, size_t{300}, kMaxRows}) {
    operands.a = gemm_bi_dense(x, GEMM_BI_BF16, GEMM_BI_ROW_MAJOR, rows, INPUTS);
    operands.b = gemm_bi_dense(w, GEMM_BI_BF16, GEMM_BI_ROW_MAJOR, OUTPUTS, INPUTS);
    operands.d = gemm_bi_dense(y, GEMM_BI_BF16, GEMM_BI_ROW_MAJOR, rows, OUTPUTS);
    check(cudaMemsetAsync(y, 0, OUTPUTS * sizeof(uint16_t), stream));
    check(gemm_bi_forward(&layer, &operands, stream));

    uint16_t first_row[OUTPUTS];
    check(cudaMemcpyAsync(first_row, y, sizeof first_row, cudaMemcpyDeviceToHost, stream));
    check(cudaStreamSynchronize(stream));
    std::printf("In a batch of %4zu, the first row's digest is %016llx\n", rows, digest(first_row));
  }
  for (void* data : {x, w, y}) check(cudaFree(data));
  check(cudaStreamDestroy(stream));
}
