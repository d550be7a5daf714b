# Finds the libtorch inside the installed PyTorch and defines dsx_torch.
#
# PyTorch's own CMake package is not used: for a CUDA build it demands a CUDA
# toolkit, which the CPU back end does not need.

if(NOT Python_EXECUTABLE AND EXISTS ${PROJECT_SOURCE_DIR}/.venv/bin/python)
  set(Python_EXECUTABLE ${PROJECT_SOURCE_DIR}/.venv/bin/python)
endif()
find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)

# Importing torch takes seconds, and only its place is needed.
execute_process(
  COMMAND ${Python_EXECUTABLE} -c
    "import importlib.util as u; print(u.find_spec('torch').submodule_search_locations[0])"
  OUTPUT_VARIABLE DSX_TORCH_DIR OUTPUT_STRIP_TRAILING_WHITESPACE
  RESULT_VARIABLE failed ERROR_QUIET)
if(failed)
  message(FATAL_ERROR "${Python_EXECUTABLE} has no PyTorch. Install it, or set "
                      "Python_EXECUTABLE to a Python that has.")
endif()

# The include folder also has the pybind11 that PyTorch was built with.
add_library(dsx_torch INTERFACE)
target_include_directories(dsx_torch SYSTEM INTERFACE ${DSX_TORCH_DIR}/include)
target_compile_definitions(dsx_torch INTERFACE AT_PER_OPERATOR_HEADERS)
target_link_libraries(dsx_torch INTERFACE
  ${DSX_TORCH_DIR}/lib/libtorch_cpu.so ${DSX_TORCH_DIR}/lib/libc10.so)
