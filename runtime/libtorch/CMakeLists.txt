add_library(dsx_libtorch STATIC
  Attention.cpp Bands.cpp DeviceTimer.cpp Dispatch.cpp Experts.cpp InPlace.cpp
  Parallel.cpp PlainAttention.cpp Scan.cpp
  StagedTransport.cpp TensorActions.cpp Tensors.cpp
  TiledAttention.cpp TorchBackend.cpp)
target_link_libraries(dsx_libtorch PUBLIC dsx_executor dsx_torch)
