// Status propagation, driver entry points and context selection, for all of the runtime's entry points.
#pragma once

#include <cudaTypedefs.h>
#include <cuda_runtime.h>

#include "gbi.h"

#define GBI_TRY(call)                           \
  do {                                          \
    const cudaError_t failure = (call);         \
    if (failure != cudaSuccess) return failure; \
  } while (false)

namespace gbi {

// Null if the driver lacks `name`. The driver is not linked, so that programs start without one.
template <class Function>
Function get_driver_function(const char* name) {
  void* function = nullptr;
  cudaGetDriverEntryPointByVersion(name, &function, 12000, cudaEnableDefault, nullptr);
  return reinterpret_cast<Function>(function);
}

// Runs `body` in the thread's current context if that is on `device`, else in the device's primary context. Restoring
// with cudaSetDevice would create a primary context and leave it current.
template <class Body>
static gbi_status run_on_device(int32_t device, Body body) {
  int current_device;
  GBI_TRY(cudaGetDevice(&current_device));
  static const auto get_context = get_driver_function<PFN_cuCtxGetCurrent_v4000>("cuCtxGetCurrent");
  static const auto set_context = get_driver_function<PFN_cuCtxSetCurrent_v4000>("cuCtxSetCurrent");
  if (!get_context || !set_context) return cudaErrorSymbolNotFound;
  CUcontext previous_context = nullptr;
  get_context(&previous_context);
  if (previous_context && current_device == device) return body();
  cudaError_t status = cudaSetDevice(device);
  if (status == cudaSuccess) status = body();
  set_context(previous_context);
  return status;
}

// A global or thread-local stream capture prohibits allocation and synchronization on other streams too, and is
// invalidated by an attempt. This lifts that restriction for the calling thread.
class RelaxedCaptureMode {
 public:
  RelaxedCaptureMode() { cudaThreadExchangeStreamCaptureMode(&mode_); }
  RelaxedCaptureMode(const RelaxedCaptureMode&) = delete;
  ~RelaxedCaptureMode() { cudaThreadExchangeStreamCaptureMode(&mode_); }

 private:
  cudaStreamCaptureMode mode_ = cudaStreamCaptureModeRelaxed;
};

}  // namespace gbi
