# cmake -S . -B build -DCMAKE_PREFIX_PATH="<gemm-bi>;<CUDA toolkit>" && cmake --build build
cmake_minimum_required(VERSION 3.20)
project(layer LANGUAGES CXX)
set(CMAKE_CXX_STANDARD 17)

find_package(gemm_bi 0.1 REQUIRED)

# The example's own CUDA runtime. gemm-bi itself needs none.
find_path(CUDA_HEADERS cuda_runtime_api.h REQUIRED)
find_library(CUDA_RUNTIME cudart_static PATH_SUFFIXES lib64 REQUIRED)
include_directories(SYSTEM ${CUDA_HEADERS})

add_executable(layer layer.cpp)
target_link_libraries(layer gemm_bi::gemm_bi ${CUDA_RUNTIME} dl rt pthread)

add_executable(layer_static layer.cpp)
target_link_libraries(layer_static gemm_bi::static ${CUDA_RUNTIME})
