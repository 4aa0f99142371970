cmake_minimum_required(VERSION 3.18)
project(trunkline LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()

find_package(Threads REQUIRED)
find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
execute_process(
  COMMAND "${Python_EXECUTABLE}" -m nanobind --cmake_dir
  OUTPUT_STRIP_TRAILING_WHITESPACE OUTPUT_VARIABLE nanobind_ROOT)
find_package(nanobind CONFIG REQUIRED)
include_directories(csrc)
# A compiler that chose where to fuse multiply-adds could round a row differently in batches of different sizes.
add_compile_options(-ffp-contract=off)

nanobind_add_module(_native NOMINSIZE csrc/module.cpp csrc/attention/plan.cpp csrc/experts.cpp csrc/threads.cpp)
target_sources(_native PRIVATE csrc/quantize.cpp csrc/routing.cpp)
target_link_libraries(_native PRIVATE Threads::Threads)

# The kernels are compiled once for each instruction set, and module.cpp chooses at run time.
function(add_variant name)
  add_library(${name} OBJECT csrc/variant.cpp)
  target_compile_definitions(${name} PRIVATE VARIANT=${name})
  target_compile_options(${name} PRIVATE -Wall -Wextra -fno-math-errno -fno-strict-aliasing ${ARGN})
  target_sources(_native PRIVATE $<TARGET_OBJECTS:${name}>)
endfunction()

add_variant(portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set_property(SOURCE csrc/quantize.cpp APPEND PROPERTY COMPILE_OPTIONS -mno-avx)  # whatever CXXFLAGS say
  add_variant(avx2 -mavx2 -mfma -mf16c)
  set(avx512 -mavx512f -mavx512bw -mavx512dq -mavx512vl -mavx512vnni -mfma -mf16c)
  add_variant(avx512_vnni ${avx512})
  add_variant(avx512_bf16 ${avx512} -mavx512bf16)
endif()

install(TARGETS _native LIBRARY DESTINATION trunkline/kernels)
