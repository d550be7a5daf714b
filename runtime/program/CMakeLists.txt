# The program format and the options, shared by the compiler and the runtime.

include(${PROJECT_SOURCE_DIR}/cmake/Protobuf.cmake)
# For cmake/Package.cmake.
set(DSX_PROTOBUF_OUTPUTS ${DSX_PROTOBUF_OUTPUTS} PARENT_SCOPE)
set(Protobuf_LIBRARY ${Protobuf_LIBRARY} PARENT_SCOPE)

add_library(dsx_program STATIC
  ${DSX_PROTOBUF_OUTPUTS} ArenaPlanner.cpp MemoryUsage.cpp OpCost.cpp
  ElementBytes.cpp InputFile.cpp Json.cpp Names.cpp ProgramFile.cpp Sizes.cpp
  Target.cpp Units.cpp ModuleUsage.cpp Validation.cpp)
# The generated files use the same static names.
set_target_properties(dsx_program PROPERTIES UNITY_BUILD OFF)
target_compile_definitions(dsx_program PUBLIC DSX_VERSION="${PROJECT_VERSION}")

# The shared library, which a wheel carries: distributions build no archive that
# a Python module could take.
target_link_libraries(dsx_program INTERFACE ${Protobuf_LIBRARY})
