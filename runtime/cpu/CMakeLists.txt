add_library(dsx_cpu STATIC
  Arena.cpp Attention.cpp CpuBackend.cpp Dispatch.cpp HostCode.cpp
  MappedTensor.cpp TensorActions.cpp Tensors.cpp Widening.cpp)
target_link_libraries(dsx_cpu PUBLIC dsx_executor dsx_torch ${CMAKE_DL_LIBS})
