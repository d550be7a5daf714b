# Schedules of pipelines, which need no MLIR.
add_library(dsx_schedules STATIC
  pipeline/Schedule.cpp pipeline/Simulator.cpp)

dsx_compiler_library(dsx_passes
  Pipeline.cpp
  RecordedOptions.cpp
  analysis/Costs.cpp
  analysis/GradientFlow.cpp
  analysis/Liveness.cpp
  analysis/MinCut.cpp
  simplify/InlineBlocks.cpp
  simplify/MaskStructure.cpp
  simplify/RecognizeAttention.cpp
  simplify/ReportAttention.cpp
  simplify/SetPrecision.cpp
  simplify/Simplify.cpp
  simplify/WrittenAttention.cpp
  tokens/ChunkLogits.cpp
  tokens/DeferredLogits.cpp
  tokens/PackTokens.cpp
  tokens/TokenRegion.cpp
  sharding/Domino.cpp
  sharding/ExpertParallel.cpp
  sharding/MeshPartition.cpp
  sharding/Partition.cpp
  sharding/Pieces.cpp
  sharding/Propagation.cpp
  sharding/Rules.cpp
  sharding/SequenceParallel.cpp
  sharding/Sequences.cpp
  sharding/SpreadAttention.cpp
  sharding/TensorParallel.cpp
  sharding/Vocabulary.cpp
  pipeline/CollectGradients.cpp
  pipeline/CutStages.cpp
  pipeline/PlaceBackward.cpp
  pipeline/PlaceForward.cpp
  pipeline/ScheduleStages.cpp
  pipeline/SplitWeightGrads.cpp
  pipeline/StepGraph.cpp
  pipeline/ScheduleOps.cpp
  zero/BucketState.cpp
  zero/DataParallel.cpp
  zero/Zero.cpp
  memory/Chunk.cpp
  memory/ChunkRegion.cpp
  memory/KeepGathered.cpp
  memory/MemoryPlan.cpp
  memory/Offload.cpp
  memory/OrderProducts.cpp
  memory/Recompute.cpp
  memory/RecomputePolicy.cpp
  memory/SpecializeBackward.cpp
  memory/SplitPhases.cpp
  compress/ChooseCodecs.cpp
  compress/Codec.cpp
  compress/ExpandCodecs.cpp
  compress/Fp8Matmul.cpp
  compress/ReplaceAveraging.cpp
  compress/SplitCollectives.cpp
  schedule/OrderCollectives.cpp
  schedule/Overlap.cpp
  schedule/OverlapActivations.cpp
  schedule/StartMoves.cpp
  lower/ExpandLosses.cpp
  lower/ExpandUpdate.cpp
  lower/DistributeConcats.cpp
  lower/Fuse.cpp
  lower/RefineShapes.cpp
  lower/CompressedOptimizers.cpp
  verify/Buckets.cpp
  verify/Verify.cpp
  verify/VerifyPipeline.cpp)
target_link_libraries(dsx_passes PUBLIC dsx_dialect dsx_options dsx_schedules)

dsx_tablegen(dsx_passes Passes.td Passes.h.inc -gen-pass-decls -name Dsx)
