find_package(Threads REQUIRED)

# Each missing library adds its Debian package, so that one message has the whole line to run.
set(missing_packages "")

macro(overspill_library target header library package)
  find_path(${library}_INCLUDE_DIR ${header})
  find_library(${library}_LIBRARY ${library})
  if(NOT ${library}_INCLUDE_DIR OR NOT ${library}_LIBRARY)
    string(APPEND missing_packages " ${package}")
  endif()
  add_library(${target} UNKNOWN IMPORTED GLOBAL)
  set_target_properties(${target} PROPERTIES IMPORTED_LOCATION ${${library}_LIBRARY}
                                             INTERFACE_INCLUDE_DIRECTORIES ${${library}_INCLUDE_DIR})
endmacro()

macro(overspill_package name package)
  find_package(${name} ${ARGN} QUIET)
  if(NOT ${name}_FOUND)
    string(APPEND missing_packages " ${package}")
  endif()
endmacro()

overspill_library(system::uring liburing.h uring liburing-dev)
overspill_library(system::numa numa.h numa libnuma-dev)
overspill_library(system::hwy hwy/highway.h hwy libhwy-dev)
overspill_library(system::gloo gloo/context.h gloo libgloo-dev)
overspill_library(system::tbb oneapi/tbb.h tbb libtbb-dev)
overspill_library(system::xxhash xxhash.h xxhash libxxhash-dev)
overspill_package(fmt libfmt-dev)
overspill_package(nlohmann_json nlohmann-json3-dev)
if(OVERSPILL_PYTHON)
  overspill_package(Python python3-dev 3.11 COMPONENTS Interpreter Development.Module)
endif()
if(OVERSPILL_TESTS)
  overspill_package(GTest libgtest-dev)
endif()

if(missing_packages)
  message(FATAL_ERROR "System libraries are missing. On Debian or Ubuntu, install them with:\n"
                      " sudo apt-get install${missing_packages}")
endif()
