# What runs a program on one rank. The format itself is in program/.

add_subdirectory(transport)
add_subdirectory(executor)
add_subdirectory(libtorch)
add_subdirectory(cpu)
if(DSX_HAS_CUDA)
  add_subdirectory(cuda)
endif()
