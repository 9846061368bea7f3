# Builds the CPU executor, rbln_cli.targets.cpu._native. pip runs this through scikit-build-core.
cmake_minimum_required(VERSION 3.18)
project(rbln_native LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(NATIVE ${CMAKE_CURRENT_SOURCE_DIR}/rbln_cli/targets/cpu/native)

if(RBLN_SANITIZE)  # for `make fuzz` and `make test-threads`
  add_compile_options(-O1 -g1 -fsanitize=${RBLN_SANITIZE} -fno-sanitize-recover=all)
  add_link_options(-fsanitize=${RBLN_SANITIZE})
endif()

find_package(Threads REQUIRED)
find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)

nanobind_add_module(_native NOMINSIZE
  ${NATIVE}/module.cpp ${NATIVE}/program.cpp ${NATIVE}/thread_pool.cpp ${NATIVE}/isa.cpp
  ${NATIVE}/probe.cpp ${NATIVE}/ops.cpp ${NATIVE}/attention_ops.cpp ${NATIVE}/grid_ops.cpp
  ${NATIVE}/copy_ops.cpp ${NATIVE}/expert_ops.cpp ${NATIVE}/recurrent_ops.cpp)
target_compile_options(_native PRIVATE -Wall -Wextra)
target_link_libraries(_native PRIVATE Threads::Threads)

# One copy of the kernels for each instruction set. With contraction off, a multiply and an add
# fuse only where the source says so, and every tile shape rounds alike.
function(add_kernels isa header)
  add_library(kernels_${isa} OBJECT ${NATIVE}/kernels.cpp)
  target_compile_definitions(kernels_${isa} PRIVATE RBLN_ISA=${isa} RBLN_SIMD="${header}")
  target_compile_options(kernels_${isa} PRIVATE
    -Wall -Wextra -ffp-contract=off -fno-math-errno ${ARGN})
  target_link_libraries(_native PRIVATE kernels_${isa})
endfunction()

add_kernels(plain plain.h)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(AVX2 -mavx2 -mfma -mf16c)
  set(AVX512 -mavx512f -mavx512bw -mavx512dq -mavx512vl)
  if(RBLN_EMULATE_AVX512)  # for `make test-avx512`, on a machine that has only AVX2
    target_compile_definitions(_native PRIVATE RBLN_EMULATED)
    set(AVX512 -O1 -Wno-psabi -DRBLN_EMULATED
      -include ${CMAKE_CURRENT_SOURCE_DIR}/tests/targets/cpu/emulated_avx512.h)
  endif()
  if(RBLN_EVEX_VNNI)  # for `make test-avxvnni`, on a machine that has only AVX-512's VNNI
    target_compile_definitions(_native PRIVATE RBLN_EVEX_VNNI)
    set(ENCODING -DRBLN_EVEX_VNNI)
  endif()
  # The VNNI and BF16 instructions are written in assembly, and so need no flag.
  add_kernels(avx2 avx2.h ${AVX2})
  include(CheckCXXSourceCompiles)  # assemblers before binutils 2.36 lack AVX-VNNI
  check_cxx_source_compiles([[int main() { asm("{vex} vpdpbusd %ymm0, %ymm1, %ymm2"); }]] HAS_VEX_VNNI)
  if(HAS_VEX_VNNI)
    add_kernels(avxvnni avx2.h ${AVX2} -DRBLN_VNNI ${ENCODING})
    target_compile_definitions(_native PRIVATE RBLN_AVX_VNNI)
  endif()
  add_kernels(avx512bw avx512.h ${AVX2} ${AVX512})
  add_kernels(avx512 avx512.h ${AVX2} ${AVX512} -DRBLN_VNNI)
  add_kernels(avx512bf16 avx512.h ${AVX2} ${AVX512} -DRBLN_VNNI -DRBLN_BF16_DOT)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  add_kernels(neon neon.h -march=armv8.2-a+dotprod)
endif()

install(TARGETS _native LIBRARY DESTINATION rbln_cli/targets/cpu)
# The shipped recipes live at the top of the checkout, and inside the installed package.
if(NOT SKBUILD_STATE STREQUAL "editable")
  install(DIRECTORY recipes/ DESTINATION rbln_cli/recipe/shipped)
endif()
