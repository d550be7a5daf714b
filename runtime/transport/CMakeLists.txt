find_package(Threads REQUIRED)

add_library(dsx_transport STATIC
  GlooLink.cpp GlooPostings.cpp HostTransport.cpp Mesh.cpp SharedLink.cpp
  SharedSegment.cpp Sum.cpp Transport.cpp TreeLink.cpp WaitClock.cpp)
# Shared libraries link the parts that need no Protobuf.
set_target_properties(dsx_transport PROPERTIES UNITY_BUILD OFF)
target_link_libraries(dsx_transport
  PUBLIC dsx_program Threads::Threads
  PRIVATE dsx_torch)
