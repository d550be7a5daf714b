# What a wheel holds beside the Python code, dsx-opt and the runtime of this build.

set(DSX_MORE_RUNTIMES "" CACHE PATH "What `dsx-build --output` has written")
if(DSX_MORE_RUNTIMES)
  install(DIRECTORY ${DSX_MORE_RUNTIMES}/ DESTINATION dsx/runtimes)
endif()

# A wheel holds no links, so the library goes in under the name that is loaded.
file(REAL_PATH ${Protobuf_LIBRARY} protobuf)
execute_process(COMMAND ${CMAKE_OBJDUMP} -p ${protobuf}
  OUTPUT_VARIABLE headers COMMAND_ERROR_IS_FATAL ANY)
string(REGEX MATCH "SONAME +([^\n]+)" match "${headers}")
install(FILES ${protobuf} DESTINATION dsx/lib RENAME ${CMAKE_MATCH_1})

# All that dsx-build needs, with neither MLIR nor protoc.
set(sources dsx_build/sources)
install(FILES CMakeLists.txt DESTINATION ${sources})
install(DIRECTORY cmake options runtime DESTINATION ${sources} PATTERN "*.py*" EXCLUDE)
install(FILES frontend/CMakeLists.txt DESTINATION ${sources}/frontend)
install(DIRECTORY frontend/binding DESTINATION ${sources}/frontend)
install(DIRECTORY ${Protobuf_INCLUDE_DIR}/google/protobuf
  DESTINATION ${sources}/protobuf/google PATTERN compiler EXCLUDE)
install(FILES ${DSX_PROTOBUF_OUTPUTS} DESTINATION ${sources}/protobuf)
