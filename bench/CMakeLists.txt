add_library(paced STATIC paced.cpp)
target_link_libraries(paced PUBLIC overspill_internal)

if(OVERSPILL_BENCHMARKS)
  add_executable(overspill_bench main.cpp)
  target_link_libraries(overspill_bench PRIVATE paced overspill)
endif()
