# Sets Protobuf_INCLUDE_DIR and Protobuf_LIBRARY, and writes the messages' C++
# files, DSX_PROTOBUF_OUTPUTS, into the build folder.

set(shipped ${PROJECT_SOURCE_DIR}/protobuf)
if(EXISTS ${shipped})
  # These are a wheel's sources; see Package.cmake.
  set(Protobuf_INCLUDE_DIR ${shipped})
  file(GLOB Protobuf_LIBRARY ${PROJECT_SOURCE_DIR}/../../dsx/lib/libprotobuf.so.*)
else()
  find_package(Protobuf REQUIRED)
endif()

# PyTorch ships Protobuf headers of its own. The build folder comes earlier on
# the include path, so this link makes ours win.
file(CREATE_LINK ${Protobuf_INCLUDE_DIR}/google ${PROJECT_BINARY_DIR}/google
     SYMBOLIC)

set(folder ${PROJECT_BINARY_DIR}/runtime/program)
set(DSX_PROTOBUF_OUTPUTS)
foreach(name Options Program)
  set(outputs ${folder}/${name}.pb.cc ${folder}/${name}.pb.h)
  set(source ${PROJECT_SOURCE_DIR}/runtime/program/${name}.proto)
  if(EXISTS ${shipped})
    file(COPY ${shipped}/${name}.pb.cc ${shipped}/${name}.pb.h DESTINATION ${folder})
  else()
    add_custom_command(
      OUTPUT ${outputs}
      COMMAND protobuf::protoc --proto_path=${PROJECT_SOURCE_DIR}
              --proto_path=${Protobuf_INCLUDE_DIR}
              --cpp_out=${PROJECT_BINARY_DIR} ${source}
      DEPENDS ${source}
      VERBATIM)
  endif()
  list(APPEND DSX_PROTOBUF_OUTPUTS ${outputs})
endforeach()
