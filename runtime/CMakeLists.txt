# What runs a program on one rank. The format itself is in program/.

add_subdirectory(transport)
add_subdirectory(executor)
add_subdirectory(cpu)
