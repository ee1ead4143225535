find_package(Threads REQUIRED)

# Finds a library by its header and file, and names the Debian package if it is missing.
function(overspill_library target header library package)
  find_path(${library}_INCLUDE_DIR ${header})
  find_library(${library}_LIBRARY ${library})
  if(NOT ${library}_INCLUDE_DIR OR NOT ${library}_LIBRARY)
    message(FATAL_ERROR "${library} is missing. Install it: sudo apt-get install ${package}")
  endif()
  add_library(${target} UNKNOWN IMPORTED GLOBAL)
  set_target_properties(${target} PROPERTIES IMPORTED_LOCATION ${${library}_LIBRARY}
                                             INTERFACE_INCLUDE_DIRECTORIES ${${library}_INCLUDE_DIR})
endfunction()

function(overspill_require found package)
  if(NOT ${found})
    message(FATAL_ERROR "A library is missing. Install it: sudo apt-get install ${package}")
  endif()
endfunction()

overspill_library(system::uring liburing.h uring liburing-dev)
overspill_library(system::numa numa.h numa libnuma-dev)
overspill_library(system::hwy hwy/highway.h hwy libhwy-dev)
overspill_library(system::gloo gloo/context.h gloo libgloo-dev)
overspill_library(system::tbb oneapi/tbb.h tbb libtbb-dev)
find_package(fmt QUIET)
overspill_require(fmt_FOUND libfmt-dev)
find_package(nlohmann_json QUIET)
overspill_require(nlohmann_json_FOUND nlohmann-json3-dev)
