// Loops and branches whose index is a compile-time constant in the body.
#pragma once

#include "ptx/config.cuh"

namespace gbi {

// Calls body(integral_constant<i>) for i in [0, kCount), so that i can index registers and select templates.
template <int kCount, int kIndex = 0, class Body>
GBI_INLINE void static_for(Body&& body) {
  if constexpr (kIndex < kCount) {
    body(std::integral_constant<int, kIndex>{});
    static_for<kCount, kIndex + 1>(body);
  }
}

// Calls body(integral_constant<index>) for a run-time index in [kFirst, kEnd), by bisection.
template <int kEnd, int kFirst = 0, class Body>
GBI_INLINE void static_switch(int index, Body&& body) {
  constexpr int kMiddle = (kFirst + kEnd) / 2;
  if constexpr (kEnd - kFirst == 1) {
    body(std::integral_constant<int, kFirst>{});
  } else if (index < kMiddle) {
    static_switch<kMiddle, kFirst>(index, body);
  } else {
    static_switch<kEnd, kMiddle>(index, body);
  }
}

}  // namespace gbi
