cmake_minimum_required(VERSION 3.24)
project(treeproj_fast LANGUAGES CXX)

option(TREEPROJ_CUDA "Build the CUDA kernels when there is an nvcc" ON)
set(TREEPROJ_NVCC "" CACHE FILEPATH "An nvcc that knows C++20, which setup.py finds")
option(TREEPROJ_EMULATED "Build the backend on which tests run the GPU code without a GPU" OFF)
option(TREEPROJ_WERROR "Treat warnings and GPU register spills as errors" OFF)
set(TREEPROJ_ISAS "avx2;avx512" CACHE STRING "x86 instruction sets to build beside the baseline")
set(TREEPROJ_SANITIZE "" CACHE STRING "A sanitizer to build with: address or thread")

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)

find_package(Python COMPONENTS Interpreter Development.Module REQUIRED)
find_package(Threads REQUIRED)
if(NOT TREEPROJ_SANITIZE)  # sanitizers cannot see OpenMP's synchronisation
  find_package(OpenMP COMPONENTS CXX)
endif()

# No -ffast-math: charts hold infinities.
add_library(settings INTERFACE)
target_include_directories(settings INTERFACE csrc)
target_link_libraries(settings INTERFACE Threads::Threads $<TARGET_NAME_IF_EXISTS:OpenMP::OpenMP_CXX>)
target_compile_options(settings INTERFACE
  -Wall -Wextra $<$<BOOL:${TREEPROJ_WERROR}>:-Werror>
  -fno-math-errno -fno-trapping-math -ffp-contract=fast -fopenmp-simd)
if(TREEPROJ_SANITIZE)
  target_compile_options(settings INTERFACE -fsanitize=${TREEPROJ_SANITIZE} -O1 -g1)
  target_compile_definitions(settings INTERFACE TP_SANITIZED)
  target_link_options(settings INTERFACE -fsanitize=${TREEPROJ_SANITIZE})
endif()

# The baseline sources come first, so the linker keeps their copy of any shared inline function.
Python_add_library(_native MODULE WITH_SOABI csrc/bindings.cpp csrc/runtime/cpu_backend.cpp)
if(TREEPROJ_EMULATED)
  target_sources(_native PRIVATE csrc/runtime/emulated_backend.cpp)
  target_compile_definitions(_native PRIVATE TP_WITH_EMULATED)
endif()
set_source_files_properties(csrc/bindings.cpp csrc/runtime/emulated_backend.cpp
  PROPERTIES COMPILE_OPTIONS -O1)
target_link_libraries(_native PRIVATE settings)
target_include_directories(_native SYSTEM PRIVATE ${PYBIND11_INCLUDE})
target_compile_definitions(_native PRIVATE TP_ISA=baseline)

set(avx2_flags -mavx2 -mfma)
set(avx512_flags ${avx2_flags} -mavx512f -mavx512dq -mavx512vl -mavx512bw)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  foreach(isa IN LISTS TREEPROJ_ISAS)
    add_library(${isa} STATIC csrc/runtime/cpu_backend.cpp)
    target_link_libraries(${isa} PRIVATE settings)
    target_compile_definitions(${isa} PRIVATE TP_ISA=${isa})
    target_compile_options(${isa} PRIVATE ${${isa}_flags})
    string(TOUPPER ${isa} upper)
    target_compile_definitions(_native PRIVATE TP_WITH_${upper})
    target_link_libraries(_native PRIVATE ${isa})
  endforeach()
endif()

set(built_architectures "")
if(TREEPROJ_CUDA AND TREEPROJ_NVCC)
  include(CheckLanguage)
  set(ENV{CUDACXX} ${TREEPROJ_NVCC})
  check_language(CUDA)  # fails where it does not take the C++ compiler
endif()
if(TREEPROJ_CUDA AND CMAKE_CUDA_COMPILER)
  if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES)
    execute_process(COMMAND ${CMAKE_CUDA_COMPILER} --list-gpu-code OUTPUT_VARIABLE known)
    set(CMAKE_CUDA_ARCHITECTURES 75-real 80-real 90)  # 90 includes PTX, for any other card
    foreach(card 100 120)
      if(known MATCHES "sm_${card}")
        list(APPEND CMAKE_CUDA_ARCHITECTURES ${card}-real)
      endif()
    endforeach()
  endif()
  set(CMAKE_CUDA_STANDARD 20)
  set(CMAKE_CUDA_RUNTIME_LIBRARY Static)
  enable_language(CUDA)
  add_library(cuda_backend STATIC csrc/runtime/cuda_backend.cu)
  target_include_directories(cuda_backend PRIVATE csrc)
  target_compile_options(cuda_backend PRIVATE --threads=0 -Xcompiler=-Wall,-Wextra,-fvisibility=hidden)
  if(TREEPROJ_WERROR)
    target_compile_options(cuda_backend PRIVATE
      -Werror=all-warnings -Xptxas=--warn-on-spills,--warning-as-error)
  endif()
  target_compile_definitions(_native PRIVATE TP_WITH_CUDA)
  target_link_libraries(_native PRIVATE cuda_backend)
  string(REPLACE ";" " " built_architectures "${CMAKE_CUDA_ARCHITECTURES}")
endif()

target_compile_definitions(_native PRIVATE
  TP_COMPILER="${CMAKE_CXX_COMPILER_ID} ${CMAKE_CXX_COMPILER_VERSION}"
  TP_CUDA_ARCHITECTURES="${built_architectures}"
  TP_OPENMP=$<BOOL:${OpenMP_CXX_FOUND}>)
