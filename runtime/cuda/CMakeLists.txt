add_library(dsx_cuda STATIC
  Communicator.cpp CudaBackend.cpp DeviceAttention.cpp DeviceExperts.cpp Gpu.cpp
  Libraries.cpp NcclTransport.cpp PinnedMemory.cpp StoreClient.cpp
  VarlenAttention.cpp)
target_link_libraries(dsx_cuda PUBLIC
  dsx_libtorch dsx_nvidia_headers ${CMAKE_DL_LIBS})
