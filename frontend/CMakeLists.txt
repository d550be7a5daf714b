# dsx._runtime, the one module that depends on the release of PyTorch.

Python_add_library(dsx_binding MODULE WITH_SOABI
  binding/CallKeys.cpp binding/Calls.cpp
  binding/Module.cpp)
target_link_libraries(dsx_binding PRIVATE
  dsx_cpu dsx_options ${DSX_TORCH_DIR}/lib/libtorch_python.so)
target_link_options(dsx_binding PRIVATE LINKER:--exclude-libs,ALL)
if(DSX_HAS_CUDA)
  target_sources(dsx_binding PRIVATE binding/Cuda.cpp)
  target_link_libraries(dsx_binding PRIVATE dsx_cuda)
endif()

# Python imports torch first, so its libraries need no search path.
set(path "$ORIGIN/../../lib")
if(DSX_TOOLCHAIN AND NOT SKBUILD AND NOT DSX_RUNTIME_DIR)
  set(path ${DSX_TOOLCHAIN}/protobuf/lib)
endif()
set_target_properties(dsx_binding PROPERTIES
  OUTPUT_NAME _runtime
  INSTALL_RPATH "${path}"
  BUILD_WITH_INSTALL_RPATH ON)

# A checkout runs with frontend/ on the path. A wheel's build leaves it alone.
set(folder dsx/runtimes/${DSX_TORCH_ABI})
if(NOT DSX_RUNTIME_DIR AND (NOT SKBUILD OR SKBUILD_STATE STREQUAL "editable"))
  set(DSX_RUNTIME_DIR ${CMAKE_CURRENT_SOURCE_DIR}/${folder})
endif()
if(DSX_RUNTIME_DIR)
  set_target_properties(dsx_binding PROPERTIES
    LIBRARY_OUTPUT_DIRECTORY ${DSX_RUNTIME_DIR})
endif()
install(TARGETS dsx_binding LIBRARY DESTINATION ${folder})
