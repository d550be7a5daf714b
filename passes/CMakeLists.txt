# Tables for pipelines, which need no MLIR.
add_library(dsx_schedules STATIC
  pipeline/Schedule.cpp pipeline/Schedules.cpp pipeline/Simulator.cpp)

dsx_compiler_library(dsx_passes
  Pipeline.cpp
  PipelineOptions.cpp
  RecordedOptions.cpp
  analysis/Contents.cpp
  analysis/Costs.cpp
  analysis/Footprint.cpp
  analysis/GradientFlow.cpp
  analysis/Liveness.cpp
  analysis/MaskStructure.cpp
  analysis/MinCut.cpp
  analysis/SumTerms.cpp
  simplify/InlineBlocks.cpp
  simplify/RecognizeAttention.cpp
  simplify/SetPrecision.cpp
  simplify/Simplify.cpp
  split/Domino.cpp
  split/ExpertParallel.cpp
  split/MeshPartition.cpp
  split/Partition.cpp
  split/Pieces.cpp
  split/Propagation.cpp
  split/RingAttention.cpp
  split/Rules.cpp
  split/SequenceParallel.cpp
  split/Sequences.cpp
  split/SpreadAttention.cpp
  split/TensorParallel.cpp
  split/Vocabulary.cpp
  pipeline/CollectGradients.cpp
  pipeline/CutStages.cpp
  pipeline/PlaceBackward.cpp
  pipeline/PlaceForward.cpp
  pipeline/ScheduleStages.cpp
  pipeline/SplitWeightGrads.cpp
  pipeline/StepGraph.cpp
  pipeline/Tables.cpp
  partition/BucketState.cpp
  partition/DataParallel.cpp
  partition/Zero.cpp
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
  lower/LowTraffic.cpp
  lower/Update.cpp
  verify/Buckets.cpp
  verify/Terms.cpp
  verify/Verify.cpp
  verify/VerifyPipeline.cpp)
target_link_libraries(dsx_passes PUBLIC dsx_dialect dsx_options dsx_schedules)

dsx_tablegen(dsx_passes Passes.td Passes.h.inc -gen-pass-decls -name Dsx)
