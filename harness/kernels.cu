// Kernels that generate test data, and that simulate the other work of a program.
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>

#include "ptx/pdl.cuh"

namespace {

constexpr int kThreads = 256;

__device__ uint64_t split_mix(uint64_t state) {
  state *= 0x9E3779B97F4A7C15;
  state = (state ^ state >> 30) * 0xBF58476D1CE4E5B9;
  state = (state ^ state >> 27) * 0x94D049BB133111EB;
  return state ^ state >> 31;
}

__device__ double sample_normal(uint64_t index, uint64_t seed) {
  const uint64_t bits = split_mix(index + split_mix(seed));
  const float radius = sqrtf(-2 * __logf((float(bits >> 40) + 1) * 0x1p-24f));
  return double(radius) * (cospif(uint32_t(bits) * 0x1p-31f) + (bits >> 32 & 0xFF) * 0x1p-45);
}

template <class T>
__global__ void fill_normal(T* data, uint64_t count, uint64_t seed) {
  for (uint64_t i = blockIdx.x * uint64_t(kThreads) + threadIdx.x; i < count; i += gridDim.x * kThreads)
    data[i] = T(sample_normal(i, seed));
}

// Signed values of `value_bits`, whose range spans ±4 standard deviations, stored in `bits` each.
__global__ void fill_integers(uint8_t* data, uint64_t count, uint64_t seed, int value_bits, int bits) {
  const int limit = 1 << (value_bits - 1), per_byte = 8 / bits;
  for (uint64_t i = blockIdx.x * uint64_t(kThreads) + threadIdx.x; i < count; i += gridDim.x * kThreads) {
    uint32_t byte = bits == 1 ? split_mix(i + split_mix(seed)) : 0;
    for (int element = 0; bits > 1 && element < per_byte; ++element) {
      const int value = min(max(int(rint(sample_normal(i * per_byte + element, seed) * limit / 4)), -limit), limit - 1);
      byte |= (value & ((1 << bits) - 1)) << element * bits;
    }
    data[i] = byte;
  }
}

// A graph's weights, of which one in eight is INT32_MAX (no edge).
__global__ void fill_weights(int* data, uint64_t count, uint64_t seed) {
  for (uint64_t i = blockIdx.x * uint64_t(kThreads) + threadIdx.x; i < count; i += gridDim.x * kThreads)
    data[i] = split_mix(i + seed) % 8 ? int(sample_normal(i, seed) * 1e4) : INT32_MAX;
}

// Booleans, so sparse that some results of a large GEMM are still false.
__global__ void fill_edges(uint8_t* data, uint64_t count, uint64_t seed) {
  for (uint64_t i = blockIdx.x * uint64_t(kThreads) + threadIdx.x; i < count; i += gridDim.x * kThreads)
    data[i] = split_mix(i + split_mix(seed)) % 100 == 0;
}

__global__ void increment_word(uint32_t* word) { *word += 1; }

// Runs launch_dependents and then spins for `cycles`, so that a dependent without a grid dependency wait reads stale
// data.
__global__ void copy_after_delay(char* destination, const char* source, uint64_t bytes, int64_t cycles) {
  gbi::launch_dependents();
  for (const int64_t start = clock64(); clock64() - start < cycles;) {
  }
  for (uint64_t i = blockIdx.x * uint64_t(kThreads) + threadIdx.x; i < bytes; i += gridDim.x * kThreads) {
    destination[i] = source[i];
  }
}

// Does not wait for the previous kernel, and so runs as soon as that one calls launch_dependents.
__global__ void copy_byte_early(char* destination, const volatile char* source) { *destination = *source; }

// Occupies shared memory on its SM, and generates global memory traffic.
__global__ void generate_contention(uint32_t* words, uint64_t count, int64_t cycles) {
  __shared__ volatile uint32_t occupied[12000];
  uint64_t index = blockIdx.x * uint64_t(kThreads) + threadIdx.x;
  for (const int64_t start = clock64(); clock64() - start < cycles; index += gridDim.x * kThreads)
    occupied[threadIdx.x] = ++words[index % count];
}

template <class... Parameters, class... Arguments>
int launch(void (*kernel)(Parameters...), int blocks, int threads, cudaStream_t stream, Arguments... arguments) {
  const cudaLaunchConfig_t config{.gridDim = dim3(blocks), .blockDim = dim3(threads), .stream = stream};
  return cudaLaunchKernelEx(&config, kernel, Parameters(arguments)...);
}

}  // namespace

extern "C" {

// A float type is identified by `bits` and `precision`.
int harness_fill_normal(cudaStream_t stream, void* data, uint64_t count, int bits, int precision, bool is_integer,
                        uint64_t seed) {
  const auto fill = [&](auto kernel, auto... rest) {
    return launch(kernel, 2048, kThreads, stream, data, count, seed, rest...);
  };
  if (is_integer && bits == 32) return fill(fill_weights);
  if (is_integer && bits == 8 && precision == 1) return fill(fill_edges);
  if (is_integer) return fill(fill_integers, precision, bits);
  if (bits == 8) return precision == 4 ? fill(fill_normal<__nv_fp8_e4m3>) : fill(fill_normal<__nv_fp8_e5m2>);
  if (bits == 16) return precision == 11 ? fill(fill_normal<__half>) : fill(fill_normal<__nv_bfloat16>);
  return bits == 32 ? fill(fill_normal<float>) : fill(fill_normal<double>);
}

int harness_touch(cudaStream_t stream, uint32_t* word) { return launch(increment_word, 1, 1, stream, word); }

int harness_hog(cudaStream_t stream, uint32_t* words, uint64_t count, int blocks, int64_t cycles) {
  return launch(generate_contention, blocks, kThreads, stream, words, count, cycles);
}

int harness_copy_byte_early(cudaStream_t stream, char* destination, const char* source) {
  cudaLaunchAttribute attribute{.id = cudaLaunchAttributeProgrammaticStreamSerialization};
  attribute.val.programmaticStreamSerializationAllowed = 1;
  const cudaLaunchConfig_t config{.gridDim = 1, .blockDim = 1, .stream = stream, .attrs = &attribute, .numAttrs = 1};
  return cudaLaunchKernelEx(&config, copy_byte_early, destination, source);
}

int harness_late_copy(cudaStream_t stream, void* destination, const void* source, uint64_t bytes, int64_t cycles) {
  return launch(copy_after_delay, 16, kThreads, stream, destination, source, bytes, cycles);
}
}
