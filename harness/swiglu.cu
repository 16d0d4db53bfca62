// The elementwise kernel that follows cuBLASLt in the baseline of a gated GEMM, written as serving engines write it:
// with 16-byte accesses and approximate instructions.
#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "common/vector.cuh"

namespace {

constexpr int kThreads = 256;

template <class T, int kCount>
__global__ void apply_swiglu(const T* stacked, T* output, uint32_t vectors_per_row, uint32_t vector_count) {
  using Vector = gbi::Vector<T, kCount>;
  const uint32_t index = blockIdx.x * kThreads + threadIdx.x;
  if (index >= vector_count) return;
  const Vector* source = reinterpret_cast<const Vector*>(stacked) + index + index / vectors_per_row * vectors_per_row;
  Vector gate = source[0];
  const Vector up = source[vectors_per_row];
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    const float value = gate.data[i];
    gate.data[i] = __fdividef(value, 1 + __expf(-value)) * float(up.data[i]);
  }
  reinterpret_cast<Vector*>(output)[index] = gate;
}

template <class T, int kCount = 16 / sizeof(T)>
int launch(cudaStream_t stream, const void* stacked, void* output, uint32_t row_count, uint32_t col_count) {
  if (col_count % kCount) return launch<T, 1>(stream, stacked, output, row_count, col_count);
  const uint32_t vector_count = col_count / kCount * row_count;
  const cudaLaunchConfig_t config{
      .gridDim = (vector_count + kThreads - 1) / kThreads, .blockDim = kThreads, .stream = stream};
  return cudaLaunchKernelEx(&config, apply_swiglu<T, kCount>, static_cast<const T*>(stacked), static_cast<T*>(output),
                            col_count / kCount, vector_count);
}

}  // namespace

// A float type is identified by its `precision`.
extern "C" int harness_swiglu(cudaStream_t stream, const void* stacked, void* output, uint32_t row_count,
                              uint32_t col_count, int precision) {
  const auto launch_typed = precision == 8 ? launch<__nv_bfloat16> : precision == 11 ? launch<__half> : launch<float>;
  return launch_typed(stream, stacked, output, row_count, col_count);
}
