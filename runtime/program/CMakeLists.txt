# The program format and the options, shared by the compiler and the runtime.

# Protobuf is linked in, so that users need not install it.
set(Protobuf_USE_STATIC_LIBS ON)
find_package(Protobuf REQUIRED)

set(generated)
foreach(name Options Program)
  set(outputs ${CMAKE_CURRENT_BINARY_DIR}/${name}.pb.cc
              ${CMAKE_CURRENT_BINARY_DIR}/${name}.pb.h)
  add_custom_command(
    OUTPUT ${outputs}
    COMMAND protobuf::protoc --proto_path=${PROJECT_SOURCE_DIR}
            --cpp_out=${PROJECT_BINARY_DIR}
            ${CMAKE_CURRENT_SOURCE_DIR}/${name}.proto
    DEPENDS ${name}.proto
    VERBATIM)
  list(APPEND generated ${outputs})
endforeach()

add_library(dsx_program STATIC
  ${generated} Checksum.cpp Json.cpp Options.cpp ProgramFile.cpp Sizes.cpp
  Validation.cpp)
target_compile_definitions(dsx_program PUBLIC DSX_VERSION="${PROJECT_VERSION}")
target_link_libraries(dsx_program PUBLIC protobuf::libprotobuf)
