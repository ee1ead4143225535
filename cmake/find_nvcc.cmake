# Decides whether to build for CUDA. If not, OVERSPILL_WHY_NO_CUDA has the cause and the remedy,
# which the build keeps for its run-time error. `cmake -P` runs this file alone.
cmake_policy(VERSION 3.22)

function(overspill_try_nvcc fault)
  if(NOT CMAKE_CUDA_COMPILER AND NOT "$ENV{CUDACXX}" STREQUAL "")
    separate_arguments(nvcc UNIX_COMMAND "$ENV{CUDACXX}")
  elseif(CMAKE_CUDA_COMPILER)
    set(nvcc ${CMAKE_CUDA_COMPILER})
  else()
    # NVIDIA's installers do not put it on the PATH.
    find_program(nvcc nvcc PATHS ENV CUDA_HOME ENV CUDA_PATH /usr/local/cuda /opt/cuda
                 PATH_SUFFIXES bin NO_CACHE)
  endif()
  if(NOT nvcc)
    set(${fault} "there was no nvcc on the PATH, in CUDA_HOME or in /usr/local/cuda" PARENT_SCOPE)
    return()
  endif()
  list(GET nvcc 0 program)

  execute_process(COMMAND ${program} --version OUTPUT_VARIABLE said ERROR_QUIET)
  if(NOT said MATCHES "release ([0-9]+\\.[0-9]+)")
    set(${fault} "${program} did not run" PARENT_SCOPE)
    return()
  elseif(CMAKE_MATCH_1 VERSION_LESS 12.5)
    set(${fault} "${program} is of CUDA ${CMAKE_MATCH_1}" PARENT_SCOPE)
    return()
  endif()

  # Most often it refuses a host compiler that is newer than itself.
  separate_arguments(flags UNIX_COMMAND "$ENV{CUDAFLAGS} ${CMAKE_CUDA_FLAGS}")
  foreach(host IN LISTS CMAKE_CUDA_HOST_COMPILER ITEMS $ENV{CUDAHOSTCXX})
    list(APPEND flags -ccbin ${host})
  endforeach()
  execute_process(COMMAND mktemp OUTPUT_VARIABLE output OUTPUT_STRIP_TRAILING_WHITESPACE)
  execute_process(COMMAND ${nvcc} ${flags} -std=c++20 -x cu -ptx /dev/null -o ${output}
                  RESULT_VARIABLE failed OUTPUT_VARIABLE said ERROR_VARIABLE said)
  file(REMOVE ${output})
  if(failed)
    string(REGEX MATCH "[^\n]*(error|fatal)[^\n]*" said "${said}")
    set(${fault} "${program} did not compile (${said}). CUDAHOSTCXX can name a g++ that it supports"
        PARENT_SCOPE)
  elseif("$ENV{CUDACXX}" STREQUAL "" AND NOT CMAKE_CUDA_COMPILER)
    set(CMAKE_CUDA_COMPILER ${program} CACHE FILEPATH "CUDA compiler" FORCE)
  endif()
endfunction()

# As `gpu_is_present` in offload/machine.cpp. nvidia-smi also finds the GPUs of WSL.
function(overspill_has_gpu result)
  file(GLOB found /dev/nvidia[0-9]*)
  execute_process(COMMAND nvidia-smi -L OUTPUT_VARIABLE listed ERROR_QUIET TIMEOUT 30)
  file(GLOB cards /sys/bus/pci/devices/*)
  foreach(card IN LISTS cards)
    file(STRINGS ${card}/uevent facts)
    if(facts MATCHES "PCI_CLASS=3.*PCI_ID=10DE:" AND NOT facts MATCHES "DRIVER=")
      list(APPEND found ${card})
    endif()
  endforeach()
  if(found OR listed MATCHES "GPU 0")
    set(${result} ON PARENT_SCOPE)
  endif()
endfunction()

function(overspill_find_nvcc why)
  if(NOT OVERSPILL_CUDA)
    set(${why} "OVERSPILL_CUDA was OFF. Build it again without that setting." PARENT_SCOPE)
    return()
  endif()
  overspill_try_nvcc(fault)
  if(NOT fault)
    return()
  endif()
  string(CONCAT reason "${fault}. Build with the nvcc of CUDA 12.5 or newer, which CUDACXX can "
                "name, or install the wheel of scripts/wheel, which fetches a toolkit of its own.")
  set(${why} "${reason}" PARENT_SCOPE)
  if(NOT OVERSPILL_CUDA STREQUAL "AUTO")
    message(FATAL_ERROR "OVERSPILL_CUDA is ${OVERSPILL_CUDA}, but ${reason}")
  endif()
  # pip hides the warnings of a build that succeeds.
  overspill_has_gpu(has_gpu)
  if(has_gpu)
    message(FATAL_ERROR "This machine has an NVIDIA GPU, but ${reason} To build for the CPU alone, "
                        "set OVERSPILL_CUDA=OFF, in pip's environment or with cmake -D.")
  endif()
  message(WARNING "Building for the CPU only: ${reason}")
endfunction()

set(OVERSPILL_WHY_NO_CUDA "")
overspill_find_nvcc(OVERSPILL_WHY_NO_CUDA)
