# The C++ unit tests.

find_package(GTest REQUIRED)

if(DSX_BUILD_RUNTIME)
  # One executable, since loading libtorch takes longer than the tests do.
  add_executable(dsx-runtime-tests
    runtime/ArenaPlannerTest.cpp runtime/AttentionTest.cpp
    runtime/ExecutableTest.cpp runtime/LoopbackGroup.cpp
    runtime/MappedTensorTest.cpp runtime/OptionsTest.cpp
    runtime/ProgramBuilder.cpp runtime/ProgramFileTest.cpp
    runtime/TransportTest.cpp)
  target_link_libraries(dsx-runtime-tests PRIVATE dsx_cpu
    GTest::gmock GTest::gtest_main)

  add_library(dsx_test_kernels MODULE runtime/Kernels.cpp)
  add_dependencies(dsx-runtime-tests dsx_test_kernels)
  target_compile_definitions(dsx-runtime-tests PRIVATE
    DSX_TEST_KERNELS="$<TARGET_FILE:dsx_test_kernels>")

  add_test(NAME runtime COMMAND dsx-runtime-tests)
endif()

# pytest loads this before it runs programs for cuda:simulated.
add_library(dsx_gpu_simulator MODULE gpu/Simulator.cpp)
