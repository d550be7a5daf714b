# Finds the libtorch inside the installed PyTorch and defines dsx_torch.
#
# PyTorch's own CMake package is not used: for a CUDA build it demands a CUDA
# toolkit, which the CPU back end does not need.

if(NOT Python_EXECUTABLE AND EXISTS ${PROJECT_SOURCE_DIR}/.venv/bin/python)
  set(Python_EXECUTABLE ${PROJECT_SOURCE_DIR}/.venv/bin/python)
endif()
find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)

# -E looks past the isolation of pip's builds, at the PyTorch that the user has.
find_file(DSX_RELEASES releases.py NO_DEFAULT_PATH
  PATHS ${PROJECT_SOURCE_DIR}/frontend/dsx_build ${PROJECT_SOURCE_DIR}/..)
foreach(flag -B -E)
  execute_process(COMMAND ${Python_EXECUTABLE} ${flag} ${DSX_RELEASES}
    OUTPUT_VARIABLE found OUTPUT_STRIP_TRAILING_WHITESPACE)
  if(found)
    break()
  endif()
endforeach()
if(NOT found)
  message(FATAL_ERROR "${Python_EXECUTABLE} has no PyTorch. Install it, or set "
                      "Python_EXECUTABLE to a Python that has.")
endif()
list(POP_FRONT found DSX_TORCH_DIR DSX_TORCH_ABI)

# The include folder also has the pybind11 that PyTorch was built with.
add_library(dsx_torch INTERFACE)
target_include_directories(dsx_torch SYSTEM INTERFACE ${DSX_TORCH_DIR}/include)
# conda keeps that, and CUDA's headers, among the environment's.
cmake_path(SET DSX_CONDA_INCLUDE NORMALIZE ${DSX_TORCH_DIR}/../../../../include)
if(NOT EXISTS ${DSX_TORCH_DIR}/include/pybind11)
  target_compile_options(dsx_torch INTERFACE -idirafter${DSX_CONDA_INCLUDE})
endif()
target_compile_definitions(dsx_torch INTERFACE AT_PER_OPERATOR_HEADERS)
target_link_libraries(dsx_torch INTERFACE
  ${DSX_TORCH_DIR}/lib/libtorch_cpu.so ${DSX_TORCH_DIR}/lib/libc10.so)
