cmake_minimum_required(VERSION 3.22)
project(mlp CXX)

if(NOT TARGET overspill::overspill)
  find_package(overspill REQUIRED)
endif()
find_library(OPENBLAS openblas REQUIRED)

add_executable(mlp mlp.cpp)
target_link_libraries(mlp PRIVATE overspill::overspill ${OPENBLAS})

option(MLP_CUDA "Also build mlp_cuda, which needs nvcc and cuBLAS" OFF)
if(MLP_CUDA)
  if(NOT CMAKE_CUDA_ARCHITECTURES)
    set(CMAKE_CUDA_ARCHITECTURES 80)
  endif()
  enable_language(CUDA)
  find_package(CUDAToolkit REQUIRED)
  add_library(mlp_kernel STATIC cuda_kernel.cu)
  set_target_properties(mlp_kernel PROPERTIES CUDA_STANDARD 17 CUDA_RUNTIME_LIBRARY None)

  add_executable(mlp_cuda mlp.cpp)
  target_compile_definitions(mlp_cuda PRIVATE MLP_CUDA)
  target_link_libraries(mlp_cuda PRIVATE overspill::overspill mlp_kernel CUDA::cublas
                                         CUDA::cudart_static)
endif()
