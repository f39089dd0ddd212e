# Builds each native library whose compiler is present. With none, the package is pure Python.
cmake_minimum_required(VERSION 3.24)
project(jaxcast LANGUAGES NONE)

option(JAXCAST_CUDA "Build the CUDA library if nvcc is found" ON)

include(CheckLanguage)
check_language(CXX)
if(NOT CMAKE_CXX_COMPILER OR WIN32)
  message(STATUS "jaxcast: no GCC or Clang, so only the StableHLO backend is installed")
  return()
endif()
enable_language(CXX)

find_package(Python REQUIRED COMPONENTS Interpreter)
execute_process(
  COMMAND ${Python_EXECUTABLE} -c "import jax; print(jax.ffi.include_dir(), end='')"
  OUTPUT_VARIABLE XLA_INCLUDE_DIR COMMAND_ERROR_IS_FATAL ANY)

function(add_kernels platform source)
  add_library(jaxcast_${platform} MODULE ${source})
  target_include_directories(jaxcast_${platform} SYSTEM PRIVATE ${XLA_INCLUDE_DIR})
  set_target_properties(jaxcast_${platform} PROPERTIES
    CXX_STANDARD 17 CXX_VISIBILITY_PRESET hidden
    CUDA_STANDARD 17 CUDA_VISIBILITY_PRESET hidden CUDA_RUNTIME_LIBRARY Static
    SUFFIX .so)
  install(TARGETS jaxcast_${platform} LIBRARY DESTINATION jaxcast/_lib)
endfunction()

add_kernels(cpu csrc/cpu.cc)
# Nothing reads the exception flags. Without this, GCC will not vectorise a `?:` over float results.
target_compile_options(jaxcast_cpu PRIVATE -fno-trapping-math)

if(JAXCAST_CUDA)
  check_language(CUDA)
endif()
if(JAXCAST_CUDA AND CMAKE_CUDA_COMPILER)
  if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES)
    set(CMAKE_CUDA_ARCHITECTURES 80-real 90) # 90 includes PTX, which newer chips compile
  endif()
  enable_language(CUDA)
  add_kernels(cuda csrc/cuda.cu)
  target_compile_options(jaxcast_cuda PRIVATE --threads=0)
endif()
