// Traits of element types and kinds of arithmetic.
#pragma once

#include "ptx/config.cuh"

namespace gbi {

static_assert(GBI_I32 < GBI_F32 && GBI_F32 < GBI_BF16 && GBI_BF16 + 1 == GBI_F16 && GBI_F16 < GBI_F64 &&
                  GBI_F64 < GBI_E4M3 && GBI_E4M3 + 1 == GBI_E5M2 && GBI_E5M2 < GBI_S8 && GBI_S8 + 1 == GBI_U8 &&
                  GBI_BOOL < GBI_S4,
              "kernels compare and offset gbi_type values, so their order is fixed");

GBI_CONSTEXPR bool is_32_bit(gbi_type type) { return type <= GBI_F32; }
GBI_CONSTEXPR int get_element_bytes(gbi_type type) {
  return is_32_bit(type) ? 4 : type < GBI_F64 ? 2 : type == GBI_F64 ? 8 : 1;
}
GBI_CONSTEXPR int get_element_bits(gbi_type type) {
  return type == GBI_B1 ? 1 : type >= GBI_S4 ? 4 : 8 * get_element_bytes(type);
}
GBI_CONSTEXPR bool is_quantized(gbi_arithmetic arithmetic) { return arithmetic >= GBI_INTEGER; }
GBI_CONSTEXPR bool is_semiring(gbi_arithmetic arithmetic) {
  return arithmetic >= GBI_SEMIRING_F32 && arithmetic <= GBI_SEMIRING_I32;
}

// The element types that a kernel reads.
template <gbi_type kFirst, gbi_type... kRest>
struct TypeList {
  static constexpr int kMinElementBytes = std::min({get_element_bytes(kFirst), get_element_bytes(kRest)...}),
                       kMaxElementBytes = get_element_bytes(kFirst);
  static_assert(((get_element_bytes(kRest) <= kMaxElementBytes) && ...), "kFirst must be the largest type of the list");

  static constexpr bool contains(gbi_type type) { return type == kFirst || ((type == kRest) || ...); }

  // Calls body(integral_constant<type>).
  template <class Body>
  GBI_INLINE static void dispatch(gbi_type type, Body body) {
    if constexpr (sizeof...(kRest) > 0) {
      if (type != kFirst) return TypeList<kRest...>::dispatch(type, body);
    }
    body(std::integral_constant<gbi_type, kFirst>{});
  }
};

template <class Acc>
using FloatTypes = std::conditional_t<sizeof(Acc) == 8, TypeList<GBI_F64>, TypeList<GBI_F32, GBI_BF16, GBI_F16>>;

GBI_CONSTEXPR bool is_signed(gbi_type type) { return type == GBI_S8 || type == GBI_S4; }

// A supported input. The default `gbi_input_traits` is an unsupported one.
constexpr gbi_input_traits make_input_traits(gbi_type stage_type, gbi_major_order_support major_orders = GBI_ANY_MAJOR,
                                             uint32_t value_shift = 0) {
  return {.is_supported = true,
          .stage_type = stage_type,
          .major_orders = major_orders,
          .piece_count = 1,
          .value_shift = value_shift};
}

}  // namespace gbi
