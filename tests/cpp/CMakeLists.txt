include(GoogleTest)

if(CMAKE_BUILD_TYPE STREQUAL "Release")
  add_compile_options($<$<COMPILE_LANGUAGE:CXX>:-O1>) # Halves the time to build.
endif()

set(CMAKE_UNITY_BUILD_BATCH_SIZE 0)

add_library(hostile_device OBJECT support/hostile_device.cpp)
target_link_libraries(hostile_device PUBLIC overspill_internal)

# What runs on every kind of device.
add_library(
  device_tests OBJECT
  support/rig.cpp
  support/toy_job.cpp
  support/toy_reference.cpp
  support/toy_trainer.cpp
  activations_test.cpp
  frozen_bytes_test.cpp
  gradients_test.cpp
  kernels_test.cpp
  lockstep_test.cpp
  moments_test.cpp
  optimizers_test.cpp
  ranks_test.cpp
  resume_test.cpp
  routes_test.cpp
  seams_test.cpp
  training_test.cpp)
set_source_files_properties(kernels_test.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
target_link_libraries(device_tests PUBLIC overspill_internal system::hwy GTest::gtest_main)

add_executable(overspill_tests checkpoint_test.cpp checksums_test.cpp containers_test.cpp
                               engine_test.cpp nvme_test.cpp planes_test.cpp planning_test.cpp
                               report_test.cpp search_test.cpp watchdog_test.cpp host_memory_test.cpp)
target_link_libraries(overspill_tests PRIVATE device_tests hostile_device overspill)
gtest_discover_tests(overspill_tests DISCOVERY_MODE PRE_TEST NO_PRETTY_VALUES)

add_test(NAME Example.LearnsTheSameOnNvme COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/check_example $<TARGET_FILE:mlp>)
if(NOT OVERSPILL_SANITIZE)
  add_test(NAME Package.BuildsTheExampleAndTheManualsProgram
           COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/check_package ${PROJECT_SOURCE_DIR} ${PROJECT_BINARY_DIR})
endif()

if(NOT OVERSPILL_WITH_CUDA)
  return()
endif()
target_compile_definitions(device_tests PRIVATE OVERSPILL_WITH_CUDA)
target_include_directories(device_tests SYSTEM PUBLIC ${CUDAToolkit_INCLUDE_DIRS})

if(NOT OVERSPILL_SANITIZE)
  add_subdirectory(../ptx ptx)
endif()

# It has NCCL's name, so that the engine's dlopen finds it loaded.
add_library(standin SHARED standin/cuda_runtime.cpp standin/kernel_launch.cpp
                           standin/misbehaviour.cpp standin/nccl.cpp)
set_target_properties(standin PROPERTIES OUTPUT_NAME nccl SOVERSION 2 UNITY_BUILD OFF
                                         LIBRARY_OUTPUT_DIRECTORY standin)
target_include_directories(standin SYSTEM PRIVATE ${CUDAToolkit_INCLUDE_DIRS})
target_link_libraries(standin PRIVATE hostile_device)

add_executable(standin_tests nccl_abi_test.cpp standin/driver_test.cpp standin/misbehaviour_test.cpp
                             standin/standin_test.cpp)
set_source_files_properties(nccl_abi_test.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
target_link_libraries(standin_tests PRIVATE device_tests hostile_device overspill_engine
                                            overspill_kernels overspill_offload standin)
gtest_discover_tests(standin_tests DISCOVERY_MODE PRE_TEST NO_PRETTY_VALUES TEST_PREFIX "StandIn."
                     TEST_FILTER "*Gpu*:StandIn*:CudaD*:NcclAbi*:Misbehav*")

if(NOT TARGET mlp_cuda)
  return()
endif()
add_executable(mlp_on_standin ../../examples/mlp.cpp standin/example_calls.cpp)
set_target_properties(mlp_on_standin PROPERTIES UNITY_BUILD OFF)
target_compile_definitions(mlp_on_standin PRIVATE MLP_CUDA)
target_include_directories(mlp_on_standin SYSTEM PRIVATE ${CUDAToolkit_INCLUDE_DIRS})
target_link_libraries(mlp_on_standin PRIVATE overspill_engine overspill_kernels overspill_offload
                                             standin ${OPENBLAS})
add_test(NAME StandIn.Example.LearnsAsOnTheCpu
         COMMAND ${PROJECT_SOURCE_DIR}/tests/gpu/compare_example $<TARGET_FILE:mlp>
                 $<TARGET_FILE:mlp_on_standin> 1)

# What scripts/gpu-check compares mlp_cuda with.
add_executable(mlp_without_blas ../../examples/mlp.cpp support/plain_blas.cpp)
set_target_properties(mlp_without_blas PROPERTIES UNITY_BUILD OFF)
set_source_files_properties(support/plain_blas.cpp PROPERTIES COMPILE_OPTIONS -O3)
target_link_libraries(mlp_without_blas PRIVATE overspill)
