// `setmaxnreg`, and constraints on the compiler's register allocation.
#pragma once

#include "ptx/config.cuh"

namespace gbi {

// Every thread of a warpgroup must execute the same call.
template <int kRegisters>
GBI_INLINE void decrease_max_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
GBI_INLINE void increase_max_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

// Keeps the compiler from moving uses of `d` across a wgmma_wait.
template <class Acc, int kCount>
GBI_INLINE void fence_operands(Acc (&d)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    if constexpr (std::is_integral_v<Acc>) {
      asm volatile("" : "+r"(d[i])::"memory");
    } else {
      asm volatile("" : "+f"(d[i])::"memory");
    }
  }
}

// Keeps ptxas from computing these values again inside a loop, which it does even when registers are plentiful. A
// shuffle from the same lane is the cheapest instruction that it does not see through.
template <int kCount>
GBI_INLINE void pin_registers(uint32_t (&values)[kCount]) {
#pragma unroll
  for (uint32_t& value : values) value = __shfl_xor_sync(kFullWarpMask, value, 0);
}

// An addition that the compiler cannot reassociate. In a loop it would otherwise keep each multiple of `bytes`.
GBI_INLINE void advance_pointer(const char*& pointer, int64_t bytes) {
  asm volatile("add.s64 %0, %0, %1;" : "+l"(pointer) : "l"(bytes));
}

// A move that the compiler cannot eliminate or reorder. It would otherwise rename whole arrays, which costs registers,
// or convert a branch to selects, which makes every path execute all moves.
GBI_INLINE void move_register(float& to, float from) { asm volatile("mov.f32 %0, %1;" : "=f"(to) : "f"(from)); }

}  // namespace gbi
