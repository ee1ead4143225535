cmake_minimum_required(VERSION 3.22)
project(packed_overspill CXX)
set(CMAKE_CXX_STANDARD 20)

file(GLOB library lib/liboverspill.so.*)
add_library(overspill INTERFACE)
target_include_directories(overspill INTERFACE include)
# The old kind of search path also finds what the library itself needs.
target_link_libraries(overspill INTERFACE ${library} -Wl,--disable-new-dtags)
add_subdirectory(python)
