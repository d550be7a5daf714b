# Tables for pipelines, which need no MLIR.
add_library(dsx_schedules STATIC
  pipeline/Schedule.cpp pipeline/Schedules.cpp pipeline/Simulator.cpp)

dsx_compiler_library(dsx_passes
  Pipeline.cpp
  analysis/GradientFlow.cpp
  analysis/Liveness.cpp
  analysis/MaskStructure.cpp
  analysis/MinCut.cpp
  simplify/InlineBlocks.cpp
  simplify/RecognizeAttention.cpp
  simplify/SetPrecision.cpp
  simplify/Simplify.cpp
  partition/BucketState.cpp
  partition/DataParallel.cpp
  partition/Zero.cpp
  memory/KeepGathered.cpp
  memory/SpecializeBackward.cpp
  memory/SplitPhases.cpp
  schedule/OrderCollectives.cpp
  schedule/Overlap.cpp
  lower/ExpandLosses.cpp
  lower/ExpandUpdate.cpp
  lower/Fuse.cpp
  verify/Verify.cpp)
target_link_libraries(dsx_passes PUBLIC dsx_dialect)

dsx_tablegen(dsx_passes Passes.td Passes.h.inc -gen-pass-decls -name Dsx)
