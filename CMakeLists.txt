# Builds each native library whose compiler is present. With none, the package is pure Python.
cmake_minimum_required(VERSION 3.24)
project(jaxcast LANGUAGES NONE)

option(JAXCAST_CUDA "Build the CUDA library if nvcc is found" ON)
option(JAXCAST_AVX512 "Build the CPU's kernels for AVX-512 too" ON)

include(CheckLanguage)
check_language(CXX)
if(NOT CMAKE_CXX_COMPILER OR WIN32)
  message(STATUS "jaxcast: no GCC or Clang, so only the StableHLO backend is installed")
  return()
endif()
enable_language(CXX)

find_package(Python REQUIRED COMPONENTS Interpreter)
include(csrc/kernels.cmake)

add_kernels(cpu csrc/cpu/handler.cc)

include(CheckCXXSymbolExists)
check_cxx_symbol_exists(__x86_64__ cstddef JAXCAST_X86)
check_cxx_symbol_exists(__aarch64__ cstddef JAXCAST_ARM)
if(JAXCAST_ARM)
  # Otherwise a * b + c is rounded once or twice, as the compiler likes, in the portable set too.
  add_compile_options(-ffp-contract=off)
endif()

# Compiles the CPU's kernels for one instruction set, with these options.
function(add_instruction_set name)
  add_library(${name} OBJECT
    csrc/cpu/casts.cc csrc/cpu/general_cast.cc csrc/cpu/sources.cc
    csrc/cpu/products.cc csrc/cpu/integer_products.cc csrc/cpu/rounded_rows.cc)
  target_include_directories(${name} PRIVATE csrc)
  # Nothing reads the exception flags. Without this, GCC will not vectorise a `?:` over floats.
  target_compile_options(${name} PRIVATE -fno-trapping-math ${ARGN})
  set_target_properties(${name} PROPERTIES
    CXX_STANDARD 17 CXX_VISIBILITY_PRESET hidden POSITION_INDEPENDENT_CODE ON)
  target_sources(jaxcast_cpu PRIVATE $<TARGET_OBJECTS:${name}>)
endfunction()

# The linker keeps the first copy of an inline function, so the least demanding set comes first.
add_instruction_set(portable)
if(JAXCAST_X86)
  target_compile_definitions(jaxcast_cpu PRIVATE JAXCAST_HAS_AVX2)
  add_instruction_set(avx2 -DJAXCAST_AVX2 -mavx2 -mfma -mf16c)
endif()
if(JAXCAST_X86 AND JAXCAST_AVX512)
  target_compile_definitions(jaxcast_cpu PRIVATE JAXCAST_HAS_AVX512)
  add_instruction_set(avx512 -DJAXCAST_AVX512 -mavx512bw -mavx512dq -mavx512vl -mfma -mf16c)
endif()
if(JAXCAST_ARM)
  target_compile_definitions(jaxcast_cpu PRIVATE JAXCAST_HAS_NEON)
  add_instruction_set(neon -DJAXCAST_NEON -march=armv8.2-a+dotprod)
endif()
install(TARGETS jaxcast_cpu LIBRARY DESTINATION jaxcast/_lib)

if(JAXCAST_CUDA)
  check_language(CUDA)
endif()
if(JAXCAST_CUDA AND CMAKE_CUDA_COMPILER)
  if(DEFINED CMAKE_CUDA_ARCHITECTURES)
    set(ENV{CUDAARCHS} "${CMAKE_CUDA_ARCHITECTURES}")
  endif()
  foreach(name Python_EXECUTABLE CMAKE_BUILD_TYPE CMAKE_MAKE_PROGRAM CMAKE_CXX_COMPILER
          CMAKE_CUDA_COMPILER CMAKE_CUDA_HOST_COMPILER CMAKE_CUDA_FLAGS)
    if(${name})
      list(APPEND settings "-D${name}=${${name}}")
    endif()
  endforeach()
  set(folder ${CMAKE_BINARY_DIR}/cuda)
  execute_process(
    COMMAND ${CMAKE_CTEST_COMMAND} --build-and-test ${CMAKE_SOURCE_DIR}/csrc/cuda ${folder}
      --build-generator ${CMAKE_GENERATOR} --build-noclean --build-options ${settings}
    RESULT_VARIABLE failed)
  if(failed)
    message(WARNING "jaxcast: nvcc cannot build the CUDA library, so it is left out; see above")
  else()
    install(PROGRAMS ${folder}/libjaxcast_cuda.so DESTINATION jaxcast/_lib)
  endif()
endif()
