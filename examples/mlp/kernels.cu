// The example's own elementwise kernels.
#include <cuda_bf16.h>

namespace {

constexpr int kThreads = 256;

__global__ void relu_backward(__nv_bfloat16* gradient, const __nv_bfloat16* pre_activation, int count) {
  const int i = blockIdx.x * kThreads + threadIdx.x;
  if (i < count && float(pre_activation[i]) <= 0) gradient[i] = 0;
}

__global__ void round_to_bf16(__nv_bfloat16* rounded, const float* values, int count) {
  const int i = blockIdx.x * kThreads + threadIdx.x;
  if (i < count) rounded[i] = values[i];
}

template <class Input>
int launch(void (*kernel)(__nv_bfloat16*, const Input*, int), cudaStream_t stream, __nv_bfloat16* output,
           const Input* input, int count) {
  const cudaLaunchConfig_t config{.gridDim = dim3(count / kThreads + 1), .blockDim = dim3(kThreads), .stream = stream};
  return cudaLaunchKernelEx(&config, kernel, output, input, count);
}

}  // namespace

extern "C" int mlp_relu_backward(cudaStream_t stream, __nv_bfloat16* gradient, const __nv_bfloat16* pre_activation,
                                 int count) {
  return launch(relu_backward, stream, gradient, pre_activation, count);
}

extern "C" int mlp_round_to_bf16(cudaStream_t stream, __nv_bfloat16* rounded, const float* values, int count) {
  return launch(round_to_bf16, stream, rounded, values, count);
}
