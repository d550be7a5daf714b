# Finds MLIR and defines what the compiler's targets need of it.

set(root /usr/lib/llvm-22)
if(DSX_TOOLCHAIN)
  set(root ${DSX_TOOLCHAIN})
elseif(DEFINED ENV{DSX_LLVM_ROOT})
  set(root $ENV{DSX_LLVM_ROOT})
endif()
set(DSX_LLVM_ROOT ${root} CACHE PATH "Where LLVM and MLIR 22 are")
# MLIR's own package would demand its shared library, which is not used.
find_package(LLVM 22.1 CONFIG PATHS ${DSX_LLVM_ROOT} NO_DEFAULT_PATH QUIET)
if(NOT LLVM_FOUND OR NOT EXISTS ${LLVM_LIBRARY_DIR}/libMLIRIR.a)
  message(FATAL_ERROR
    "MLIR 22 was not found under ${DSX_LLVM_ROOT}. In the dsx sources, run "
    "scripts/system-packages, or without root `export "
    "DSX_TOOLCHAIN=$(scripts/toolchain)`. Or set DSX_LLVM_ROOT.")
endif()

add_library(dsx_mlir_headers INTERFACE)
target_include_directories(dsx_mlir_headers SYSTEM INTERFACE ${LLVM_INCLUDE_DIRS})

# The imported targets pull in the shared libLLVM, which users would then need.
# The archives, linked as one group, leave dsx-opt with no such dependency.
file(GLOB archives
  ${LLVM_LIBRARY_DIR}/libMLIR*.a ${LLVM_LIBRARY_DIR}/libLLVM*.a
  ${LLVM_LIBRARY_DIR}/liblldELF.a ${LLVM_LIBRARY_DIR}/liblldCommon.a)
list(FILTER archives EXCLUDE REGEX "Test|CAPI|MlirOptMain|Fuzz")
find_library(DSX_ZLIB NAMES libz.a z REQUIRED)
find_library(DSX_ZSTD NAMES libzstd.a zstd REQUIRED)
find_package(Threads REQUIRED)
add_library(dsx_mlir_libraries INTERFACE)
target_link_libraries(dsx_mlir_libraries INTERFACE
  -Wl,--start-group ${archives} -Wl,--end-group
  ${DSX_ZLIB} ${DSX_ZSTD} Threads::Threads ${CMAKE_DL_LIBS})
target_link_options(dsx_mlir_libraries INTERFACE -Wl,--gc-sections)

# Runs mlir-tblgen on `source` with the remaining arguments, as part of `target`.
function(dsx_tablegen target source output)
  set(path ${CMAKE_CURRENT_BINARY_DIR}/${output})
  file(GLOB definitions ${CMAKE_CURRENT_SOURCE_DIR}/*.td)
  list(TRANSFORM LLVM_INCLUDE_DIRS PREPEND -I OUTPUT_VARIABLE includes)
  add_custom_command(OUTPUT ${path}
    COMMAND ${LLVM_TOOLS_BINARY_DIR}/mlir-tblgen ${ARGN} ${includes}
            -I${PROJECT_SOURCE_DIR} --write-if-changed -o ${path}
            ${CMAKE_CURRENT_SOURCE_DIR}/${source}
    DEPENDS ${definitions} VERBATIM)
  target_sources(${target} PRIVATE ${path})
endfunction()

# A library of the compiler. Nearly all of dsx-opt's time is spent inside LLVM,
# so its own code is optimised lightly, which halves the build.
function(dsx_compiler_library target)
  add_library(${target} STATIC ${ARGN})
  target_link_libraries(${target} PUBLIC dsx_mlir_headers)
  target_compile_options(${target} PUBLIC $<$<CONFIG:Release>:-O1>)
endfunction()
