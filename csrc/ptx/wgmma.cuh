// `wgmma.mma_async`, with operand A in shared memory (SS) or in registers (RS). `Traits` is a WgmmaTraits. A new
// block_n needs a line in the lists at the end.
#pragma once

#include "ptx/config.cuh"

namespace gbi {

GBI_INLINE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
GBI_INLINE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int kPending>
GBI_INLINE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// The asm operand numbers of the accumulators after the first four, for each N.
#define GBI_COLS_8(X)
#define GBI_COLS_16(X) GBI_COLS_8(X) X(7, 8, 9, 10)
#define GBI_COLS_24(X) GBI_COLS_16(X) X(11, 12, 13, 14)
#define GBI_COLS_32(X) GBI_COLS_24(X) X(15, 16, 17, 18)
#define GBI_COLS_40(X) GBI_COLS_32(X) X(19, 20, 21, 22)
#define GBI_COLS_48(X) GBI_COLS_40(X) X(23, 24, 25, 26)
#define GBI_COLS_56(X) GBI_COLS_48(X) X(27, 28, 29, 30)
#define GBI_COLS_64(X) GBI_COLS_56(X) X(31, 32, 33, 34)
#define GBI_COLS_72(X) GBI_COLS_64(X) X(35, 36, 37, 38)
#define GBI_COLS_80(X) GBI_COLS_72(X) X(39, 40, 41, 42)
#define GBI_COLS_88(X) GBI_COLS_80(X) X(43, 44, 45, 46)
#define GBI_COLS_96(X) GBI_COLS_88(X) X(47, 48, 49, 50)
#define GBI_COLS_104(X) GBI_COLS_96(X) X(51, 52, 53, 54)
#define GBI_COLS_112(X) GBI_COLS_104(X) X(55, 56, 57, 58)
#define GBI_COLS_120(X) GBI_COLS_112(X) X(59, 60, 61, 62)
#define GBI_COLS_128(X) GBI_COLS_120(X) X(63, 64, 65, 66)
#define GBI_COLS_136(X) GBI_COLS_128(X) X(67, 68, 69, 70)
#define GBI_COLS_144(X) GBI_COLS_136(X) X(71, 72, 73, 74)
#define GBI_COLS_152(X) GBI_COLS_144(X) X(75, 76, 77, 78)
#define GBI_COLS_160(X) GBI_COLS_152(X) X(79, 80, 81, 82)
#define GBI_COLS_168(X) GBI_COLS_160(X) X(83, 84, 85, 86)
#define GBI_COLS_176(X) GBI_COLS_168(X) X(87, 88, 89, 90)
#define GBI_COLS_184(X) GBI_COLS_176(X) X(91, 92, 93, 94)
#define GBI_COLS_192(X) GBI_COLS_184(X) X(95, 96, 97, 98)
#define GBI_COLS_200(X) GBI_COLS_192(X) X(99, 100, 101, 102)
#define GBI_COLS_208(X) GBI_COLS_200(X) X(103, 104, 105, 106)
#define GBI_COLS_216(X) GBI_COLS_208(X) X(107, 108, 109, 110)
#define GBI_COLS_224(X) GBI_COLS_216(X) X(111, 112, 113, 114)
#define GBI_COLS_232(X) GBI_COLS_224(X) X(115, 116, 117, 118)
#define GBI_COLS_240(X) GBI_COLS_232(X) X(119, 120, 121, 122)
#define GBI_COLS_248(X) GBI_COLS_240(X) X(123, 124, 125, 126)
#define GBI_COLS_256(X) GBI_COLS_248(X) X(127, 128, 129, 130)

#define GBI_NAME(i, j, k, l) ",%" #i ",%" #j ",%" #k ",%" #l
#define GBI_FLOATS(i, j, k, l) , "+f"(d[i - 3]), "+f"(d[j - 3]), "+f"(d[k - 3]), "+f"(d[l - 3])
#define GBI_INTEGERS(i, j, k, l) , "+r"(d[i - 3]), "+r"(d[j - 3]), "+r"(d[k - 3]), "+r"(d[l - 3])

// The descriptors are listed as outputs, so that their operand numbers do not depend on N.
// Whether each of operands A and B has one of kTypes.
template <class Traits, gbi_type... kTypes>
concept BothOperands = ((Traits::kMmaAType == kTypes) || ...) && ((Traits::kMmaBType == kTypes) || ...);

template <class Traits>
concept ByteOperands = BothOperands<Traits, GBI_S8, GBI_U8>;

template <class Traits>
concept FloatOperands = BothOperands<Traits, GBI_BF16> || BothOperands<Traits, GBI_F16> ||
                        BothOperands<Traits, GBI_F32> || BothOperands<Traits, GBI_E4M3, GBI_E5M2>;

// clang-format off
#define GBI_WGMMA_SS(n, bind, a_type, b_type, shape, modifiers)                                         \
  if constexpr (Traits::kMmaAType == GBI_##a_type && Traits::kMmaBType == GBI_##b_type)                 \
  asm volatile("{.reg .pred p; setp.ne.b32 p, %2, 0;"                                                   \
               "wgmma.mma_async.sync.aligned.m64n" #n shape                                             \
               " {%3,%4,%5,%6" GBI_COLS_##n(GBI_NAME) "}, %0, %1, p" modifiers ";}"                     \
               : "+l"(a), "+l"(b), "+r"(accumulate) bind(3, 4, 5, 6) GBI_COLS_##n(bind));

#define GBI_WGMMA_SS_16(n, a_k_major, b_k_major, transposes)                                            \
  if constexpr (Traits::kMmaAKMajor == a_k_major && Traits::kMmaBKMajor == b_k_major) {                 \
    GBI_WGMMA_SS(n, GBI_FLOATS, BF16, BF16, "k16.f32.bf16.bf16", ", 1, 1" transposes)                   \
    GBI_WGMMA_SS(n, GBI_FLOATS, F16, F16, "k16.f32.f16.f16", ", 1, 1" transposes)                       \
  }

// d = a * b^T + (accumulate ? d : 0).
#define GBI_DEFINE_WGMMA_SS(n)                                                                          \
  template <int kN, class Traits> requires(kN == n)                                                     \
  GBI_INLINE void wgmma(float* d, uint64_t a, uint64_t b, uint32_t accumulate) {                        \
    static_assert(FloatOperands<Traits>, "unsupported wgmma types");                                    \
    GBI_WGMMA_SS_16(n, true, true, ", 0, 0")                                                            \
    GBI_WGMMA_SS_16(n, true, false, ", 0, 1")                                                           \
    GBI_WGMMA_SS_16(n, false, true, ", 1, 0")                                                           \
    GBI_WGMMA_SS_16(n, false, false, ", 1, 1")                                                          \
    GBI_WGMMA_SS(n, GBI_FLOATS, F32, F32, "k8.f32.tf32.tf32", ", 1, 1")                                 \
    GBI_WGMMA_SS(n, GBI_FLOATS, E4M3, E4M3, "k32.f32.e4m3.e4m3", ", 1, 1")                              \
    GBI_WGMMA_SS(n, GBI_FLOATS, E4M3, E5M2, "k32.f32.e4m3.e5m2", ", 1, 1")                              \
    GBI_WGMMA_SS(n, GBI_FLOATS, E5M2, E4M3, "k32.f32.e5m2.e4m3", ", 1, 1")                              \
    GBI_WGMMA_SS(n, GBI_FLOATS, E5M2, E5M2, "k32.f32.e5m2.e5m2", ", 1, 1")                              \
  }                                                                                                     \
  template <int kN, class Traits> requires(kN == n)                                                     \
  GBI_INLINE void wgmma(int* d, uint64_t a, uint64_t b, uint32_t accumulate) {                          \
    static_assert(ByteOperands<Traits> || BothOperands<Traits, GBI_B1>, "unsupported wgmma types");     \
    GBI_WGMMA_SS(n, GBI_INTEGERS, S8, S8, "k32.s32.s8.s8", "")                                          \
    GBI_WGMMA_SS(n, GBI_INTEGERS, S8, U8, "k32.s32.s8.u8", "")                                          \
    GBI_WGMMA_SS(n, GBI_INTEGERS, U8, S8, "k32.s32.u8.s8", "")                                          \
    GBI_WGMMA_SS(n, GBI_INTEGERS, U8, U8, "k32.s32.u8.u8", "")                                          \
    GBI_WGMMA_SS(n, GBI_INTEGERS, B1, B1, "k256.s32.b1.b1.and.popc", "")                                \
  }

// The same with operand A in registers, whose four operand numbers follow the accumulators'.
#define GBI_WGMMA_RS(n, numbers, bind, a_type, b_type, shape, modifiers)                                \
  if constexpr (Traits::kMmaAType == GBI_##a_type && Traits::kMmaBType == GBI_##b_type)                 \
  asm volatile("{.reg .pred p; setp.ne.b32 p, %2, 0;"                                                   \
               "wgmma.mma_async.sync.aligned.m64n" #n shape                                             \
               " {%3,%4,%5,%6" GBI_COLS_##n(GBI_NAME) "}, {" numbers "}, %1, p" modifiers ";}"          \
               : "+r"(unused), "+l"(b), "+r"(accumulate) bind(3, 4, 5, 6) GBI_COLS_##n(bind)            \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]));

#define GBI_DEFINE_WGMMA_RS(n, numbers)                                                                 \
  template <int kN, class Traits> requires(kN == n)                                                     \
  GBI_INLINE void wgmma(float* d, const uint32_t* a, uint64_t b, uint32_t accumulate, int unused = 0) { \
    static_assert(BothOperands<Traits, GBI_BF16> || BothOperands<Traits, GBI_F16> && Traits::kMmaBKMajor, \
                  "unsupported wgmma types");                                                           \
    if constexpr (Traits::kMmaBKMajor) {                                                                \
      GBI_WGMMA_RS(n, numbers, GBI_FLOATS, BF16, BF16, "k16.f32.bf16.bf16", ", 1, 1, 0")                \
      GBI_WGMMA_RS(n, numbers, GBI_FLOATS, F16, F16, "k16.f32.f16.f16", ", 1, 1, 0")                    \
    } else {                                                                                            \
      GBI_WGMMA_RS(n, numbers, GBI_FLOATS, BF16, BF16, "k16.f32.bf16.bf16", ", 1, 1, 1")                \
    }                                                                                                   \
  }                                                                                                     \
  template <int kN, class Traits> requires(kN == n)                                                     \
  GBI_INLINE void wgmma(int* d, const uint32_t* a, uint64_t b, uint32_t accumulate, int unused = 0) {   \
    static_assert(ByteOperands<Traits>, "unsupported wgmma types");                                     \
    GBI_WGMMA_RS(n, numbers, GBI_INTEGERS, S8, S8, "k32.s32.s8.s8", "")                                 \
    GBI_WGMMA_RS(n, numbers, GBI_INTEGERS, S8, U8, "k32.s32.s8.u8", "")                                 \
    GBI_WGMMA_RS(n, numbers, GBI_INTEGERS, U8, S8, "k32.s32.u8.s8", "")                                 \
    GBI_WGMMA_RS(n, numbers, GBI_INTEGERS, U8, U8, "k32.s32.u8.u8", "")                                 \
  }
// clang-format on

GBI_DEFINE_WGMMA_SS(8)
GBI_DEFINE_WGMMA_SS(16)
GBI_DEFINE_WGMMA_SS(24)
GBI_DEFINE_WGMMA_SS(32)
GBI_DEFINE_WGMMA_SS(48)
GBI_DEFINE_WGMMA_SS(64)
GBI_DEFINE_WGMMA_SS(80)
GBI_DEFINE_WGMMA_SS(96)
GBI_DEFINE_WGMMA_SS(112)
GBI_DEFINE_WGMMA_SS(128)
GBI_DEFINE_WGMMA_SS(144)
GBI_DEFINE_WGMMA_SS(160)
GBI_DEFINE_WGMMA_SS(176)
GBI_DEFINE_WGMMA_SS(192)
GBI_DEFINE_WGMMA_SS(208)
GBI_DEFINE_WGMMA_SS(224)
GBI_DEFINE_WGMMA_SS(240)
GBI_DEFINE_WGMMA_SS(256)

GBI_DEFINE_WGMMA_RS(16, "%11,%12,%13,%14")
GBI_DEFINE_WGMMA_RS(32, "%19,%20,%21,%22")
GBI_DEFINE_WGMMA_RS(48, "%27,%28,%29,%30")
GBI_DEFINE_WGMMA_RS(64, "%35,%36,%37,%38")
GBI_DEFINE_WGMMA_RS(96, "%51,%52,%53,%54")
GBI_DEFINE_WGMMA_RS(128, "%67,%68,%69,%70")
GBI_DEFINE_WGMMA_RS(160, "%83,%84,%85,%86")
GBI_DEFINE_WGMMA_RS(192, "%99,%100,%101,%102")
GBI_DEFINE_WGMMA_RS(256, "%131,%132,%133,%134")

}  // namespace gbi
