# Clusters and the forecast of a program, which need no MLIR.
add_library(dsx_forecast STATIC Cluster.cpp Forecast.cpp FunctionTime.cpp)
target_link_libraries(dsx_forecast PUBLIC dsx_program dsx_schedules)

dsx_compiler_library(dsx_planner
  Advice.cpp
  Candidates.cpp
  ClusterFile.cpp
  ParallelConfig.cpp
  Model.cpp
  Outline.cpp
  PlanJson.cpp
  Planner.cpp
  Profiles.cpp
  Sketch.cpp
  LayerSampling.cpp)
target_link_libraries(dsx_planner PUBLIC dsx_codegen dsx_forecast dsx_passes)
