# Runs nvcc's output without a GPU: launch.cu becomes PTX, which translate.py turns into C++.
find_package(Python3 3.10 REQUIRED COMPONENTS Interpreter)
set(here ${CMAKE_CURRENT_SOURCE_DIR})

# Its loops are the tests' time. The lint need not read it.
add_library(ptx_translations OBJECT)
set_target_properties(ptx_translations PROPERTIES UNITY_BUILD OFF EXPORT_COMPILE_COMMANDS OFF)
target_include_directories(ptx_translations PRIVATE ${PROJECT_SOURCE_DIR})
target_compile_options(ptx_translations PRIVATE -Og -Wno-unused-label)

function(translate module ptx)
  add_custom_command(OUTPUT ${module}.cpp COMMAND Python3::Interpreter -B ${here}/translate.py
                                                  ${module} ${ptx} ${module}.cpp
                     DEPENDS ${ptx} translate.py instructions.py VERBATIM)
  target_sources(ptx_translations PRIVATE ${module}.cpp)
endfunction()

function(translate_for module architecture)
  add_library(ptx_${module} OBJECT)
  overspill_device_code(ptx_${module})
  set_target_properties(ptx_${module} PROPERTIES CUDA_PTX_COMPILATION ON
                                                 CUDA_ARCHITECTURES ${architecture}-virtual)
  add_dependencies(ptx_translations ptx_${module})
  translate(${module} $<TARGET_OBJECTS:ptx_${module}>)
endfunction()

translate_for(Ampere 80)
if(CMAKE_CUDA_COMPILER_VERSION VERSION_GREATER_EQUAL 12.8)
  translate_for(Blackwell 120)
endif()

set(mutated ${CMAKE_CURRENT_BINARY_DIR}/mutated.ptx)
add_custom_command(OUTPUT ${mutated} COMMAND Python3::Interpreter -B ${here}/mutate.py
                                             $<TARGET_OBJECTS:ptx_Ampere> ${mutated}
                   DEPENDS $<TARGET_OBJECTS:ptx_Ampere> mutate.py VERBATIM)
translate(mutated ${mutated})

# It takes launch.cu's host code, and not the CUDA runtime that its target links.
add_executable(ptx_tests comparisons.cpp cuda_runtime.cpp gpu.cpp kernels_test.cpp
                         $<TARGET_OBJECTS:overspill_cuda_runtime>)
add_dependencies(ptx_tests overspill_cuda_runtime)
target_compile_definitions(ptx_tests PRIVATE MUTATED_PTX="${mutated}")
target_include_directories(ptx_tests SYSTEM PRIVATE ${CUDAToolkit_INCLUDE_DIRS})
target_link_libraries(ptx_tests PRIVATE ptx_translations overspill_kernels GTest::gtest_main)
gtest_discover_tests(ptx_tests DISCOVERY_MODE PRE_TEST NO_PRETTY_VALUES)
