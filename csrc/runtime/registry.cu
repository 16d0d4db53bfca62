// The entry points that need no device: the kernel table and the status strings.
#include <cuda_runtime.h>

#include "runtime/registry.h"

namespace gbi {

// The build script generates kernel_lists.inc from kernels/manifest.toml, with one line for each GEMM unit.
#define GBI_KERNEL_LIST(function) KernelList function();
#include "kernel_lists.inc"
#undef GBI_KERNEL_LIST

namespace {

const auto& get_kernel_lists() {
  static const KernelList lists[] = {
#define GBI_KERNEL_LIST(function) function(),
#include "kernel_lists.inc"
#undef GBI_KERNEL_LIST
  };
  return lists;
}

}  // namespace

const KernelEntry* find_kernel(uint32_t id) {
  for (const KernelList& list : get_kernel_lists()) {
    if (id < list.count) return &list.entries[id];
    id -= list.count;
  }
  return nullptr;
}

}  // namespace gbi

using namespace gbi;

// The build script searches a prebuilt library for this string.
extern "C" const char gbi_abi[] = "gemm-bi kernel ABI " GBI_ABI;

uint32_t gbi_get_kernel_count() {
  uint32_t count = 0;
  for (const KernelList& list : get_kernel_lists()) count += list.count;
  return count;
}

gbi_kernel_traits gbi_get_kernel_traits(uint32_t id) {
  const KernelEntry* kernel = find_kernel(id);
  return kernel ? kernel->traits : gbi_kernel_traits{};
}

const char* gbi_get_status_name(gbi_status status) { return cudaGetErrorName(cudaError_t(status)); }

const char* gbi_get_status_text(gbi_status status) { return cudaGetErrorString(cudaError_t(status)); }
