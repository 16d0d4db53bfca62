// Memory, streams, events and graphs.
#include "runtime/status.h"

using namespace gbi;

namespace {

template <class Body>
gbi_status run_in_relaxed_mode(int32_t device, Body body) {
  return run_on_device(device, [&] {
    const RelaxedCaptureMode relaxed;
    return body();
  });
}

template <class Body>
gbi_status run_on_stream(const gbi_queue* queue, Body body) {
  return run_in_relaxed_mode(queue->device, [&] { return body(static_cast<cudaStream_t>(queue->stream)); });
}

}  // namespace

gbi_status gbi_query_versions(int32_t* driver_version, int32_t* runtime_version) {
  *runtime_version = CUDART_VERSION;
  return cudaDriverGetVersion(driver_version);
}

gbi_status gbi_get_device_count(int32_t* count) { return cudaGetDeviceCount(count); }

gbi_status gbi_get_current_device(int32_t* device) { return cudaGetDevice(device); }

gbi_status gbi_malloc(int32_t device, size_t bytes, void** data) {
  return run_in_relaxed_mode(device, [&] { return cudaMalloc(data, bytes); });
}

gbi_status gbi_free(int32_t device, void* data) {
  return run_in_relaxed_mode(device, [&] { return cudaFree(data); });
}

gbi_status gbi_pool_create(int32_t device, uint64_t release_threshold, void** pool) {
  return run_in_relaxed_mode(device, [&] {
    int is_supported;
    GBI_TRY(cudaDeviceGetAttribute(&is_supported, cudaDevAttrMemoryPoolsSupported, device));
    if (!is_supported) return cudaErrorNotSupported;
    const cudaMemPoolProps properties{.allocType = cudaMemAllocationTypePinned,
                                      .location = {cudaMemLocationTypeDevice, device}};
    GBI_TRY(cudaMemPoolCreate(reinterpret_cast<cudaMemPool_t*>(pool), &properties));
    return cudaMemPoolSetAttribute(cudaMemPool_t(*pool), cudaMemPoolAttrReleaseThreshold, &release_threshold);
  });
}

gbi_status gbi_pool_destroy(int32_t device, void* pool) {
  return run_in_relaxed_mode(device, [&] { return cudaMemPoolDestroy(cudaMemPool_t(pool)); });
}

gbi_status gbi_pool_trim(int32_t device, void* pool, size_t max_bytes, uint64_t* reserved_bytes) {
  return run_in_relaxed_mode(device, [&] {
    GBI_TRY(cudaMemPoolTrimTo(cudaMemPool_t(pool), max_bytes));
    return cudaMemPoolGetAttribute(cudaMemPool_t(pool), cudaMemPoolAttrReservedMemCurrent, reserved_bytes);
  });
}

gbi_status gbi_pool_malloc(const gbi_queue* queue, void* pool, size_t bytes, void** data) {
  return run_on_stream(queue,
                       [&](auto stream) { return cudaMallocFromPoolAsync(data, bytes, cudaMemPool_t(pool), stream); });
}

gbi_status gbi_pool_free(const gbi_queue* queue, void* data) {
  return run_on_stream(queue, [&](auto stream) { return cudaFreeAsync(data, stream); });
}

gbi_status gbi_copy(const gbi_queue* queue, void* destination, const void* source, size_t bytes) {
  return run_on_stream(
      queue, [&](auto stream) { return cudaMemcpyAsync(destination, source, bytes, cudaMemcpyDefault, stream); });
}

gbi_status gbi_memset(const gbi_queue* queue, void* data, uint8_t value, size_t bytes) {
  return run_on_stream(queue, [&](auto stream) { return cudaMemsetAsync(data, value, bytes, stream); });
}

gbi_status gbi_stream_create(int32_t device, void** stream) {
  return run_in_relaxed_mode(device, [&] {
    return cudaStreamCreateWithFlags(reinterpret_cast<cudaStream_t*>(stream), cudaStreamNonBlocking);
  });
}

gbi_status gbi_stream_destroy(const gbi_queue* queue) { return run_on_stream(queue, cudaStreamDestroy); }

gbi_status gbi_stream_synchronize(const gbi_queue* queue) { return run_on_stream(queue, cudaStreamSynchronize); }

gbi_status gbi_stream_is_capturing(const gbi_queue* queue, bool* is_capturing) {
  return run_on_stream(queue, [&](auto stream) {
    cudaStreamCaptureStatus capture_status;
    GBI_TRY(cudaStreamIsCapturing(stream, &capture_status));
    *is_capturing = capture_status != cudaStreamCaptureStatusNone;
    return cudaSuccess;
  });
}

gbi_status gbi_event_record(const gbi_queue* queue, void** event) {
  return run_on_stream(queue, [&](auto stream) {
    cudaEvent_t created;
    GBI_TRY(cudaEventCreate(&created));
    const cudaError_t status = cudaEventRecord(created, stream);
    if (status == cudaSuccess) {
      *event = created;
    } else {
      cudaEventDestroy(created);
    }
    return status;
  });
}

gbi_status gbi_event_elapsed(void* start, void* end, float* milliseconds) {
  GBI_TRY(cudaEventSynchronize(cudaEvent_t(start)));
  GBI_TRY(cudaEventSynchronize(cudaEvent_t(end)));
  return cudaEventElapsedTime(milliseconds, cudaEvent_t(start), cudaEvent_t(end));
}

gbi_status gbi_event_destroy(void* event) { return cudaEventDestroy(cudaEvent_t(event)); }

gbi_status gbi_stream_wait(const gbi_queue* queue, const gbi_queue* other) {
  void* event;
  if (const gbi_status status = gbi_event_record(other, &event)) return status;
  const gbi_status status =
      run_on_stream(queue, [&](auto stream) { return cudaStreamWaitEvent(stream, cudaEvent_t(event)); });
  gbi_event_destroy(event);
  return status;
}

// Relaxed, so that this thread and others may allocate and free meanwhile.
gbi_status gbi_capture_begin(const gbi_queue* queue) {
  return run_on_stream(queue, [](auto stream) { return cudaStreamBeginCapture(stream, cudaStreamCaptureModeRelaxed); });
}

gbi_status gbi_capture_end(const gbi_queue* queue, void** graph) {
  return run_on_stream(queue, [&](auto stream) {
    cudaGraph_t captured;
    GBI_TRY(cudaStreamEndCapture(stream, &captured));
    const cudaError_t status = cudaGraphInstantiateWithFlags(reinterpret_cast<cudaGraphExec_t*>(graph), captured, 0);
    cudaGraphDestroy(captured);
    return status;
  });
}

gbi_status gbi_graph_launch(const gbi_queue* queue, void* graph) {
  return run_on_stream(queue, [&](auto stream) { return cudaGraphLaunch(cudaGraphExec_t(graph), stream); });
}

gbi_status gbi_graph_destroy(void* graph) { return cudaGraphExecDestroy(cudaGraphExec_t(graph)); }
