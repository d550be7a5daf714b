# What options may say, shared by dsx-opt and the Python package.

add_library(dsx_options STATIC Checks.cpp Fields.cpp)
target_link_libraries(dsx_options PUBLIC dsx_program)
