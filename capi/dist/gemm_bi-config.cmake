get_filename_component(_gemm_bi_prefix "${CMAKE_CURRENT_LIST_DIR}/../../.." ABSOLUTE)

if(NOT TARGET gemm_bi::gemm_bi)
  add_library(gemm_bi::gemm_bi SHARED IMPORTED)
  set_target_properties(gemm_bi::gemm_bi PROPERTIES
    IMPORTED_LOCATION "${_gemm_bi_prefix}/lib/libgemm_bi.so.1"
    IMPORTED_SONAME "libgemm_bi.so.1"
    INTERFACE_INCLUDE_DIRECTORIES "${_gemm_bi_prefix}/include")

  add_library(gemm_bi::static STATIC IMPORTED)
  set_target_properties(gemm_bi::static PROPERTIES
    IMPORTED_LOCATION "${_gemm_bi_prefix}/lib/libgemm_bi.a"
    INTERFACE_INCLUDE_DIRECTORIES "${_gemm_bi_prefix}/include"
    INTERFACE_LINK_LIBRARIES "stdc++;m;dl;rt;pthread")
endif()

unset(_gemm_bi_prefix)
