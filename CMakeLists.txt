cmake_minimum_required(VERSION 3.22)
project(overspill VERSION 0.1.0 LANGUAGES CXX)

set(OVERSPILL_CUDA AUTO CACHE STRING "Build the CUDA and NCCL back ends: ON, OFF or AUTO")
option(OVERSPILL_PYTHON "Build the Python module" OFF)
option(OVERSPILL_TESTS "Build the tests and the C++ example" OFF)
option(OVERSPILL_BENCHMARKS "Build the benchmarks" OFF)
option(OVERSPILL_WERROR "Treat warnings as errors" OFF)
set(OVERSPILL_SANITIZE "" CACHE STRING "What to pass to -fsanitize=")

include(cmake/toolchain.cmake)
include(cmake/dependencies.cmake)

add_library(overspill_headers INTERFACE)
target_include_directories(overspill_headers INTERFACE include)
target_compile_features(overspill_headers INTERFACE cxx_std_20)

# Private headers are named from the repository's root, so an include shows its layer.
add_library(overspill_internal INTERFACE)
target_include_directories(overspill_internal INTERFACE ${PROJECT_SOURCE_DIR})
target_link_libraries(overspill_internal INTERFACE overspill_headers fmt::fmt Threads::Threads)

add_subdirectory(kernels)
add_subdirectory(nvme)
add_subdirectory(offload)
add_subdirectory(src)

if(OVERSPILL_PYTHON)
  add_subdirectory(python)
endif()
if(OVERSPILL_TESTS)
  enable_testing()
  add_subdirectory(tests/cpp)
  add_subdirectory(examples)
endif()
if(OVERSPILL_BENCHMARKS)
  add_subdirectory(bench)
endif()
