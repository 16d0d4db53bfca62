// Kernel launches, tensor map encoding, and the query of which kernels a device runs.
#include <cstring>
#include <initializer_list>
#include <optional>

#include "kernels/auxiliary.h"
#include "kernels/fixed_point.h"
#include "kernels/row_reduce.h"
#include "kernels/tensor_maps.h"
#include "runtime/registry.h"
#include "runtime/status.h"

namespace gbi {
namespace {

constexpr uint32_t kMaxCachedKernels = 1024;

cudaError_t encode_tensor_map(const gbi_tensor_map& descriptor, CUtensorMap& map) {
  if (!descriptor.data) return cudaSuccess;
  static const auto encode_tiled = get_driver_function<PFN_cuTensorMapEncodeTiled_v12000>("cuTensorMapEncodeTiled");
  if (!encode_tiled) return cudaErrorSymbolNotFound;
  const cuuint32_t element_strides[] = {1, 1, 1, 1, 1};
  // The TFLOAT32 type makes TMA round to nearest even as it loads.
  const auto word_type = descriptor.rounds_to_tf32  ? CU_TENSOR_MAP_DATA_TYPE_TFLOAT32
                         : descriptor.pads_with_nan ? CU_TENSOR_MAP_DATA_TYPE_FLOAT32
                                                    : CU_TENSOR_MAP_DATA_TYPE_UINT32;
  const auto fill =
      descriptor.pads_with_nan ? CU_TENSOR_MAP_FLOAT_OOB_FILL_NAN_REQUEST_ZERO_FMA : CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE;
  const auto element_type = descriptor.element_bytes == 8   ? CU_TENSOR_MAP_DATA_TYPE_UINT64
                            : descriptor.element_bytes == 4 ? word_type
                            : descriptor.element_bytes == 2 ? CU_TENSOR_MAP_DATA_TYPE_UINT16
                                                            : CU_TENSOR_MAP_DATA_TYPE_UINT8;
  const auto swizzle = descriptor.swizzled ? CU_TENSOR_MAP_SWIZZLE_128B : CU_TENSOR_MAP_SWIZZLE_NONE;
  const auto encode = [&](uint32_t rank, const uint64_t* extents, const uint64_t* strides, const uint32_t* box) {
    // For the errors that can occur here, the driver's codes equal the runtime's.
    return cudaError_t(encode_tiled(&map, element_type, rank, const_cast<void*>(descriptor.data), extents, strides, box,
                                    element_strides, CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle,
                                    CU_TENSOR_MAP_L2_PROMOTION_L2_128B, fill));
  };
  if (!descriptor.gate_stride) return encode(3, descriptor.extents, descriptor.strides, descriptor.box);
  constexpr uint32_t kRows = GBI_GATE_ROWS;
  const uint64_t extents[] = {descriptor.extents[0], kRows, 2, descriptor.extents[1] / (2 * kRows),
                              descriptor.extents[2]},
                 strides[] = {descriptor.strides[0], descriptor.gate_stride, kRows * descriptor.strides[0],
                              descriptor.strides[1]};
  const uint32_t box[] = {descriptor.box[0], kRows, 2, descriptor.box[1] / (2 * kRows), descriptor.box[2]};
  return encode(5, extents, strides, box);
}

class LaunchConfig : public cudaLaunchConfig_t {
 public:
  LaunchConfig(dim3 block_count, uint32_t thread_count, uint32_t shared_bytes, uint32_t cluster_size)
      : cudaLaunchConfig_t{block_count, thread_count, shared_bytes, nullptr, attributes_, 0} {
    if (cluster_size > 1) add_attribute(cudaLaunchAttributeClusterDimension).clusterDim = {cluster_size, 1, 1};
  }
  LaunchConfig(const LaunchConfig&) = delete;

  cudaError_t launch(const gbi_queue& queue, const void* function, std::initializer_list<const void*> arguments) {
    stream = static_cast<cudaStream_t>(queue.stream);
    if (queue.uses_pdl)
      add_attribute(cudaLaunchAttributeProgrammaticStreamSerialization).programmaticStreamSerializationAllowed = 1;
    return cudaLaunchKernelExC(this, function, const_cast<void**>(arguments.begin()));
  }

 private:
  cudaLaunchAttributeValue& add_attribute(cudaLaunchAttributeID id) {
    attributes_[numAttrs].id = id;
    return attributes_[numAttrs++].val;
  }

  cudaLaunchAttribute attributes_[2] = {};
};

gbi_status launch_auxiliary(const gbi_queue* queue, const void* function, dim3 block_count,
                            std::initializer_list<const void*> arguments) {
  return run_on_device(queue->device, [&] {
    return LaunchConfig(block_count, kAuxiliaryThreads, 0, 1).launch(*queue, function, arguments);
  });
}

// The attribute is per context, and the caller may have created a new context. Context ids are never reused.
cudaError_t set_max_shared_bytes(uint32_t id, const void* function, uint32_t max_shared_bytes) {
  static const auto get_context_id = get_driver_function<PFN_cuCtxGetId_v12000>("cuCtxGetId");
  // For each kernel, the context in which this thread last set it.
  thread_local std::optional<unsigned long long> configured_context[kMaxCachedKernels];
  unsigned long long context;
  if (!get_context_id) return cudaErrorSymbolNotFound;
  GBI_TRY(cudaError_t(get_context_id(nullptr, &context)));
  if (id < kMaxCachedKernels && configured_context[id] == context) return cudaSuccess;
  GBI_TRY(cudaFuncSetAttribute(function, cudaFuncAttributeMaxDynamicSharedMemorySize, max_shared_bytes));
  if (id < kMaxCachedKernels) configured_context[id] = context;
  return cudaSuccess;
}

cudaError_t query_kernels(gbi_device_info& info) {
  cudaFuncAttributes attributes;
  const cudaError_t status = cudaFuncGetAttributes(&attributes, get_fill_kernel());
  if (status == cudaErrorNoKernelImageForDevice || status == cudaErrorInvalidDeviceFunction) return cudaSuccess;
  GBI_TRY(status);
  info.has_image = true;
  info.has_sm90_image = attributes.ptxVersion == 90 && info.major == 9;
  if (!info.has_sm90_image) return cudaSuccess;

  // A cluster lies within one GPC, and GPC sizes differ between devices. The manifest lists the widest kernel last.
  const KernelEntry& widest = *find_kernel(gbi_get_kernel_count() - 1);
  GBI_TRY(set_max_shared_bytes(gbi_get_kernel_count() - 1, widest.function, info.shared_per_block));
  for (const uint32_t size : {2, 4}) {
    const LaunchConfig config(size, widest.traits.thread_count, info.shared_per_block, size);
    int clusters = 0;
    GBI_TRY(cudaOccupancyMaxActiveClusters(&clusters, widest.function, &config));
    (size == 2 ? info.sms_in_clusters_of_2 : info.sms_in_clusters_of_4) = clusters * size;
  }
  return cudaSuccess;
}

}  // namespace
}  // namespace gbi

using namespace gbi;

gbi_status gbi_query_device(int32_t device, gbi_device_info* info) {
  return run_on_device(device, [&] {
    const RelaxedCaptureMode relaxed;
    cudaDeviceProp properties;
    GBI_TRY(cudaGetDeviceProperties(&properties, device));
    *info = {.major = uint32_t(properties.major),
             .minor = uint32_t(properties.minor),
             .sm_count = uint32_t(properties.multiProcessorCount),
             .shared_per_block = uint32_t(properties.sharedMemPerBlockOptin),
             .shared_per_sm = uint32_t(properties.sharedMemPerMultiprocessor),
             .l2_bytes = uint32_t(properties.l2CacheSize)};
    static_assert(sizeof(info->name) == sizeof(properties.name),
                  "gbi_device_info.name must have the size of cudaDeviceProp.name");
    memcpy(info->name, properties.name, sizeof(info->name));
    const auto query_attribute = [&](cudaDeviceAttr attribute, uint32_t& value) {
      return cudaDeviceGetAttribute(reinterpret_cast<int*>(&value), attribute, device);
    };
    GBI_TRY(query_attribute(cudaDevAttrClockRate, info->sm_clock_khz));
    GBI_TRY(query_attribute(cudaDevAttrMemoryClockRate, info->memory_clock_khz));
    GBI_TRY(query_attribute(cudaDevAttrGlobalMemoryBusWidth, info->memory_bus_bits));
    return query_kernels(*info);
  });
}

gbi_status gbi_encode_list_entry(int32_t device, const gbi_gemm_launch* launch, gbi_list_entry* entry) {
  static_assert(sizeof(entry->mma_a_map) == sizeof(CUtensorMap) && alignof(gbi_list_entry) % alignof(CUtensorMap) == 0,
                "gbi_list_entry must hold aligned CUtensorMap objects");
  entry->gemm = launch->gemm;
  return run_on_device(device, [&] {
    GBI_TRY(encode_tensor_map(launch->mma_a_map, *reinterpret_cast<CUtensorMap*>(entry->mma_a_map)));
    return encode_tensor_map(launch->mma_b_map, *reinterpret_cast<CUtensorMap*>(entry->mma_b_map));
  });
}

gbi_status gbi_launch_gemm(const gbi_queue* queue, const gbi_gemm_launch* launch) {
  const KernelEntry* kernel = find_kernel(launch->kernel_id);
  const void* function = kernel ? kernel->function : nullptr;
#ifdef GBI_SM90
  if (kernel && launch->slice_fusion) function = find_fused_kernel(launch->slice_fusion, kernel->traits);
#endif
  if (!function) return cudaErrorInvalidValue;
  return run_on_device(queue->device, [&] {
    const gbi_gemm_params& gemm = launch->gemm;
    const uint32_t id = launch->kernel_id + (launch->slice_fusion ? launch->slice_fusion * gbi_get_kernel_count() : 0);
    GBI_TRY(set_max_shared_bytes(id, function, launch->max_shared_bytes));
    TensorMaps maps;
    GBI_TRY(encode_tensor_map(launch->mma_a_map, maps.mma_a[0]));
    GBI_TRY(encode_tensor_map(launch->mma_a_edge_map, maps.mma_a[1]));
    GBI_TRY(encode_tensor_map(launch->mma_b_map, maps.mma_b[0]));
    GBI_TRY(encode_tensor_map(launch->mma_b_edge_map, maps.mma_b[1]));
    GBI_TRY(encode_tensor_map(launch->d_map, maps.d));
    LaunchConfig config(launch->block_count, launch->thread_count, launch->shared_bytes,
                        gemm.scheduler.cluster_m * gemm.scheduler.cluster_n);
    return config.launch(*queue, function, {&gemm, &maps});
  });
}

gbi_status gbi_launch_split_k_reduce(const gbi_queue* queue, const gbi_split_k_reduce* params, uint32_t block_count) {
  return launch_auxiliary(queue, get_split_k_reduce_kernel(params->arithmetic), block_count, {params});
}

gbi_status gbi_launch_elementwise(const gbi_queue* queue, const gbi_elementwise* params, uint32_t block_count) {
  return launch_auxiliary(queue, get_elementwise_kernel(params->sums.type), block_count, {params});
}

gbi_status gbi_launch_repack(const gbi_queue* queue, const gbi_repack* params, uint32_t block_count) {
  return launch_auxiliary(queue, get_repack_kernel(params->kind, params->operands[0]),
                          {block_count, params->operand_count}, {params});
}

gbi_status gbi_launch_pack_weights(const gbi_queue* queue, const gbi_pack_weights* params, uint32_t block_count) {
  return launch_auxiliary(queue, get_pack_weights_kernel(), block_count, {params});
}

gbi_status gbi_launch_dequantize(const gbi_queue* queue, const gbi_dequantize* params, uint32_t block_count) {
  return launch_auxiliary(queue, get_dequantize_kernel(params->source), block_count, {params});
}

gbi_status gbi_launch_fill(const gbi_queue* queue, void* data, uint64_t pattern, uint64_t word_count,
                           uint32_t block_count) {
  return launch_auxiliary(queue, get_fill_kernel(), block_count, {&data, &pattern, &word_count});
}

gbi_status gbi_launch_zero_tail_rows(const gbi_queue* queue, void* data, uint64_t row_bytes, const gbi_groups* groups,
                                     uint32_t block_count) {
  return launch_auxiliary(queue, get_zero_tail_rows_kernel(), block_count, {&data, &row_bytes, groups});
}

gbi_status gbi_launch_segment_table(const gbi_queue* queue, const gbi_segment_table* table) {
  return launch_auxiliary(queue, get_segment_table_kernel(), 1, {table});
}

gbi_status gbi_launch_list_table(const gbi_queue* queue, const gbi_list_table* table, uint32_t block_count) {
  return launch_auxiliary(queue, get_list_table_kernel(), block_count, {table});
}

gbi_status gbi_launch_slice(const gbi_queue* queue, const gbi_slice* params, uint32_t block_count) {
  return launch_auxiliary(queue, get_slice_kernel(*params), {block_count, params->operand_count}, {params});
}

gbi_status gbi_launch_combine(const gbi_queue* queue, const gbi_combine* params, uint32_t block_count) {
  return launch_auxiliary(queue, get_combine_kernel(params->product_layout), block_count, {params});
}

gbi_status gbi_launch_row_ends(const gbi_queue* queue, const gbi_row_ends* params) {
  return launch_auxiliary(queue, get_row_ends_kernel(), 1, {params});
}

gbi_status gbi_launch_reduce(const gbi_queue* queue, const gbi_reduce* reduce) {
  const ReduceKernel kernel = find_reduce_kernel(*reduce);
  return run_on_device(queue->device, [&] {
    LaunchConfig config(reduce->block_count, reduce->thread_count,
                        reduce->thread_count * kernel.shared_bytes_per_thread, 1);
    return config.launch(*queue, kernel.function, {reduce});
  });
}
