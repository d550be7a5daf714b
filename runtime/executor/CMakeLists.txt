add_library(dsx_executor STATIC ArenaPlanner.cpp Executable.cpp Plan.cpp)
target_link_libraries(dsx_executor PUBLIC dsx_program dsx_transport)
