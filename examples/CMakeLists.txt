cmake_minimum_required(VERSION 3.22)
project(mlp CXX)

if(NOT TARGET overspill::overspill)
  find_package(overspill REQUIRED)
endif()
find_library(OPENBLAS openblas REQUIRED)

add_executable(mlp mlp.cpp)
target_link_libraries(mlp PRIVATE overspill::overspill ${OPENBLAS})
