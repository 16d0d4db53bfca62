// Wrappers of the CUDA runtime: devices, memory, streams, events and graphs.
#ifndef GBI_RUNTIME_H
#define GBI_RUNTIME_H

#include "gbi_types.h"

#ifdef __cplusplus
extern "C" {
#endif

// A stream and its device.
typedef struct gbi_queue {
  int32_t device;
  void* stream;
  bool uses_pdl;  // Programmatic dependent launch: a kernel may start before the previous one ends.
} gbi_queue;

typedef struct gbi_device_info {
  char name[256];
  uint32_t major, minor, sm_count;
  uint32_t shared_per_block, shared_per_sm, l2_bytes;
  bool has_image;       // Some compiled code runs on this device.
  bool has_sm90_image;  // That code is the sm_90 build, which has every kernel and the grid dependency wait.
  uint32_t sms_in_clusters_of_2, sms_in_clusters_of_4;       // SMs that clusters of that many blocks can occupy.
  uint32_t sm_clock_khz, memory_clock_khz, memory_bus_bits;  // The clocks are peak values.
} gbi_device_info;

// These need no device.
const char* gbi_get_status_name(gbi_status status);
const char* gbi_get_status_text(gbi_status status);

// As 1000 * major + 10 * minor. The driver's is 0 if none is installed.
gbi_status gbi_query_versions(int32_t* driver_version, int32_t* runtime_version);
// Each call that names a device leaves the thread's current device as it was, and does not invalidate the capture of
// another stream.
gbi_status gbi_get_device_count(int32_t* count);
gbi_status gbi_get_current_device(int32_t* device);
gbi_status gbi_query_device(int32_t device, gbi_device_info* info);
gbi_status gbi_malloc(int32_t device, size_t bytes, void** data);
gbi_status gbi_free(int32_t device, void* data);
// A pool of stream-ordered scratch. Each synchronization releases its free memory above `release_threshold` bytes.
gbi_status gbi_pool_create(int32_t device, uint64_t release_threshold, void** pool);
gbi_status gbi_pool_destroy(int32_t device, void* pool);
// Releases free memory above `max_bytes`, and reports the bytes still reserved.
gbi_status gbi_pool_trim(int32_t device, void* pool, size_t max_bytes, uint64_t* reserved_bytes);
gbi_status gbi_pool_malloc(const gbi_queue* queue, void* pool, size_t bytes, void** data);
gbi_status gbi_pool_free(const gbi_queue* queue, void* data);
gbi_status gbi_copy(const gbi_queue* queue, void* destination, const void* source, size_t bytes);
gbi_status gbi_memset(const gbi_queue* queue, void* data, uint8_t value, size_t bytes);
gbi_status gbi_stream_create(int32_t device, void** stream);
gbi_status gbi_stream_destroy(const gbi_queue* queue);
gbi_status gbi_stream_synchronize(const gbi_queue* queue);
gbi_status gbi_stream_is_capturing(const gbi_queue* queue, bool* is_capturing);
// Later work on `queue` waits for the work already enqueued on `other`.
gbi_status gbi_stream_wait(const gbi_queue* queue, const gbi_queue* other);
gbi_status gbi_event_record(const gbi_queue* queue, void** event);
// Waits for both events.
gbi_status gbi_event_elapsed(void* start, void* end, float* milliseconds);
gbi_status gbi_event_destroy(void* event);
gbi_status gbi_capture_begin(const gbi_queue* queue);
gbi_status gbi_capture_end(const gbi_queue* queue, void** graph);
gbi_status gbi_graph_launch(const gbi_queue* queue, void* graph);
gbi_status gbi_graph_destroy(void* graph);

#ifdef __cplusplus
}
#endif

#endif
