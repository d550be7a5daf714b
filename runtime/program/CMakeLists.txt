# The program format and the options, shared by the compiler and the runtime.

find_package(Protobuf REQUIRED)
find_library(DSX_PROTOBUF_ARCHIVE libprotobuf.a REQUIRED)
find_library(DSX_PROTOBUF_SHARED libprotobuf.so REQUIRED)

# PyTorch ships Protobuf headers of its own. The build folder comes earlier on
# the include path, so this link makes ours win.
file(CREATE_LINK ${Protobuf_INCLUDE_DIR}/google ${PROJECT_BINARY_DIR}/google
     SYMBOLIC)

set(generated)
foreach(name Options Program)
  set(outputs ${CMAKE_CURRENT_BINARY_DIR}/${name}.pb.cc
              ${CMAKE_CURRENT_BINARY_DIR}/${name}.pb.h)
  add_custom_command(
    OUTPUT ${outputs}
    COMMAND protobuf::protoc --proto_path=${PROJECT_SOURCE_DIR}
            --proto_path=${Protobuf_INCLUDE_DIR}
            --cpp_out=${PROJECT_BINARY_DIR}
            ${CMAKE_CURRENT_SOURCE_DIR}/${name}.proto
    DEPENDS ${name}.proto
    VERBATIM)
  list(APPEND generated ${outputs})
endforeach()

add_library(dsx_program STATIC
  ${generated} ArenaPlanner.cpp MemoryUsage.cpp OpCost.cpp
  ElementBytes.cpp InputFile.cpp Json.cpp Names.cpp ProgramFile.cpp Sizes.cpp
  Target.cpp Units.cpp ModuleUsage.cpp Validation.cpp)
# The generated files use the same static names.
set_target_properties(dsx_program PROPERTIES UNITY_BUILD OFF)
target_compile_definitions(dsx_program PUBLIC DSX_VERSION="${PROJECT_VERSION}")

# Users need not install Protobuf: executables link it in. Distributions do not
# build the archive for use in a shared object, so the Python module takes the
# shared library, which the wheel carries.
set(in_module "$<STREQUAL:$<TARGET_PROPERTY:TYPE>,MODULE_LIBRARY>")
target_link_libraries(dsx_program INTERFACE
  "$<IF:${in_module},${DSX_PROTOBUF_SHARED},${DSX_PROTOBUF_ARCHIVE}>")
