add_library(dsx_cpu STATIC
  Arena.cpp CpuBackend.cpp HostAttention.cpp HostCode.cpp HostMatmul.cpp
  MappedTensor.cpp OffloadFile.cpp)
target_link_libraries(dsx_cpu PUBLIC dsx_libtorch ${CMAKE_DL_LIBS})
