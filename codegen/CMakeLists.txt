dsx_compiler_library(dsx_codegen
  Assembler.cpp
  FunctionWriter.cpp
  Listing.cpp
  Placement.cpp
  ProgramWriter.cpp
  Strided.cpp
  Tables.cpp
  kernel/LaneOps.cpp
  kernel/LoopNest.cpp
  host/HostCompiler.cpp
  host/HostKernel.cpp
  host/HostLibrary.cpp)
target_link_libraries(dsx_codegen PUBLIC dsx_dialect dsx_program)
