// Polynomial evaluation with one fma per term.
#pragma once

#include "ptx/config.cuh"

namespace gbi {

template <class T, class... Higher>
GBI_INLINE T horner(T x, T constant, Higher... higher) {
  if constexpr (sizeof...(Higher) == 0) {
    return constant;
  } else {
    return fma(horner(x, higher...), x, constant);
  }
}

}  // namespace gbi
