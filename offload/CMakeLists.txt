add_library(overspill_offload STATIC budget.cpp host_pool.cpp interrupt.cpp machine.cpp tiers.cpp
                                     cpu/cpu_device.cpp)
target_link_libraries(overspill_offload PUBLIC overspill_nvme PRIVATE overspill_kernels system::numa)

if(OVERSPILL_WITH_CUDA)
  target_sources(overspill_offload PRIVATE cuda/cuda_device.cpp)
  target_include_directories(overspill_offload SYSTEM PRIVATE ${CUDAToolkit_INCLUDE_DIRS})
  target_link_libraries(overspill_offload PRIVATE ${CMAKE_DL_LIBS})
endif()
