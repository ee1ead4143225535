add_library(overspill_kernels STATIC adam_scalars.cpp host/grains.cpp host/host_kernels.cpp
                                     host/simd.cpp host/simd_adamw.cpp host/workers.cpp)
target_link_libraries(overspill_kernels PUBLIC overspill_internal PRIVATE system::hwy system::tbb)
set_source_files_properties(host/simd.cpp host/simd_adamw.cpp host/workers.cpp
                            PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)

if(OVERSPILL_SANITIZE STREQUAL "thread")
  set_source_files_properties(host/workers.cpp PROPERTIES COMPILE_OPTIONS -fno-sanitize=thread
                                                          COMPILE_DEFINITIONS OVERSPILL_TSAN)
endif()

if(OVERSPILL_WITH_CUDA)
  target_sources(overspill_kernels PRIVATE cuda/cuda_kernels.cpp)
  target_include_directories(overspill_kernels SYSTEM PRIVATE ${CUDAToolkit_INCLUDE_DIRS})

  # Compiles device code as the product does. See Note [The same bits everywhere].
  function(overspill_device_code target)
    target_sources(${target} PRIVATE ${PROJECT_SOURCE_DIR}/kernels/cuda/launch.cu)
    target_compile_options(${target} PRIVATE --fmad=false --ftz=false --prec-div=true --prec-sqrt=true)
    target_include_directories(${target} PRIVATE ${PROJECT_SOURCE_DIR} ${PROJECT_SOURCE_DIR}/include)
    set_target_properties(${target} PROPERTIES CUDA_RUNTIME_LIBRARY None UNITY_BUILD OFF)
  endfunction()

  # The device code and the CUDA runtime are apart, so that tests can link a stand-in for both.
  add_library(overspill_cuda_runtime STATIC)
  overspill_device_code(overspill_cuda_runtime)
  target_link_libraries(overspill_cuda_runtime PRIVATE CUDA::cudart_static)
endif()
