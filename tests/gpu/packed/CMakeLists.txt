cmake_minimum_required(VERSION 3.22)
project(packed_overspill CXX)
set(CMAKE_CXX_STANDARD 20)

file(GLOB library lib/liboverspill.so.*)
add_library(overspill INTERFACE)
target_include_directories(overspill INTERFACE include)
# The old kind of search path also finds what the library itself needs.
target_link_libraries(overspill INTERFACE ${library} -Wl,--disable-new-dtags)
add_subdirectory(python)

# The CUDA example, on PyTorch's cuBLAS or else the system's. Without one, only its own test fails.
execute_process(COMMAND ${Python_EXECUTABLE} -c "import sys; print(*sys.path, sep=';', end='')"
                OUTPUT_VARIABLE packages)
find_library(CUBLAS NAMES libcublas.so.13 libcublas.so.12 NAMES_PER_DIR
             HINTS ${packages} ENV LD_LIBRARY_PATH PATHS /usr/local/cuda/lib64
             PATH_SUFFIXES nvidia/cu13/lib nvidia/cublas/lib)
if(CUBLAS)
  file(GLOB objects lib/example/*.o)
  add_executable(mlp_cuda ${objects})
  set_target_properties(mlp_cuda PROPERTIES LINKER_LANGUAGE CXX
                                            RUNTIME_OUTPUT_DIRECTORY ${PROJECT_SOURCE_DIR}/lib)
  target_link_libraries(mlp_cuda PRIVATE overspill ${CUBLAS}
                                         ${PROJECT_SOURCE_DIR}/lib/example/libcudart_static.a dl rt pthread)
endif()
