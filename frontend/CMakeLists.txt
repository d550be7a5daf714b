# dsx._runtime, the package's one extension module.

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
set_target_properties(dsx_binding PROPERTIES
  OUTPUT_NAME _runtime
  INSTALL_RPATH "$ORIGIN/lib"
  BUILD_WITH_INSTALL_RPATH ON)

# A checkout runs with frontend/ on the path. A wheel's build leaves it alone.
if(NOT SKBUILD OR SKBUILD_STATE STREQUAL "editable")
  set_target_properties(dsx_binding PROPERTIES
    LIBRARY_OUTPUT_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR}/dsx)
endif()
install(TARGETS dsx_binding LIBRARY DESTINATION dsx)

# A wheel holds no links, so the library goes in under the name that is loaded.
file(REAL_PATH ${DSX_PROTOBUF_SHARED} protobuf)
execute_process(COMMAND ${CMAKE_OBJDUMP} -p ${protobuf}
  OUTPUT_VARIABLE headers COMMAND_ERROR_IS_FATAL ANY)
string(REGEX MATCH "SONAME +([^\n]+)" match "${headers}")
install(FILES ${protobuf} DESTINATION dsx/lib RENAME ${CMAKE_MATCH_1})
