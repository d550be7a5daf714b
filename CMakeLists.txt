cmake_minimum_required(VERSION 3.25)
include(cmake/Toolchain.cmake)
project(dsx VERSION 0.1.0 LANGUAGES C CXX)

option(DSX_BUILD_COMPILER "Build dsx-opt (needs MLIR)" ON)
option(DSX_BUILD_RUNTIME "Build the runtime and its binding (needs PyTorch)" ON)
option(DSX_BUILD_TESTS "Build the C++ unit tests (needs GoogleTest)" OFF)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
add_compile_options(-Wall -Wextra -Wno-unused-parameter)

# Headers are included by their path from the root; generated ones likewise.
include_directories(${PROJECT_SOURCE_DIR})
include_directories(SYSTEM ${PROJECT_BINARY_DIR})

add_subdirectory(runtime/program)
add_subdirectory(options)

if(DSX_BUILD_COMPILER)
  include(cmake/Mlir.cmake)
  add_subdirectory(dialect)
  add_subdirectory(passes)
  add_subdirectory(codegen)
  add_subdirectory(tools/dsx-opt)
endif()

if(DSX_BUILD_RUNTIME)
  include(cmake/Torch.cmake)
  include(cmake/Cuda.cmake)
  add_subdirectory(runtime)
  add_subdirectory(frontend)
endif()

if(DSX_BUILD_TESTS)
  enable_testing()
  add_subdirectory(test)
endif()
