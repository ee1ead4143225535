add_library(paced STATIC paced.cpp)
target_link_libraries(paced PUBLIC overspill_internal)

if(OVERSPILL_BENCHMARKS)
  add_executable(overspill_bench main.cpp)
  target_link_libraries(overspill_bench PRIVATE paced overspill)
  add_library(no_checksums MODULE no_checksums.cpp)
  add_dependencies(overspill_bench no_checksums)
endif()
