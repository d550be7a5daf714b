add_library(dsx_executor STATIC
  Exchange.cpp Executable.cpp HostCounts.cpp Measurements.cpp Plan.cpp Replays.cpp
  ScheduleExecutor.cpp)
target_link_libraries(dsx_executor PUBLIC dsx_program dsx_transport)
