# The C++ unit tests.

find_package(GTest REQUIRED)

if(DSX_BUILD_COMPILER)
  add_executable(dsx-pass-tests passes/ScheduleTest.cpp
    passes/StreamSimulatorTest.cpp planner/ForecastTest.cpp)
  target_link_libraries(dsx-pass-tests PRIVATE dsx_forecast dsx_schedules
    GTest::gmock GTest::gtest_main)
  add_test(NAME passes COMMAND dsx-pass-tests)
endif()

if(DSX_BUILD_RUNTIME)
  # One executable, since loading libtorch takes longer than the tests do.
  # A unity build must read libtorch's headers before any `using namespace dsx`.
  add_executable(dsx-runtime-tests
    runtime/Devices.cpp runtime/LoopbackGroup.cpp
    runtime/ArenaPlannerTest.cpp runtime/AttentionTest.cpp
    runtime/BandsTest.cpp
    runtime/ExchangeTest.cpp runtime/ExecutableTest.cpp runtime/ExpertsTest.cpp
    runtime/InPlaceTest.cpp
    runtime/MappedTensorTest.cpp runtime/MeasurementsTest.cpp
    runtime/MeshTest.cpp
    runtime/OffloadTest.cpp runtime/OptionsTest.cpp
    runtime/ProgramBuilder.cpp runtime/ProgramFileTest.cpp
    runtime/ScanTest.cpp runtime/ScheduleExecutorTest.cpp
    runtime/TransportTest.cpp runtime/TreeLinkTest.cpp runtime/WaitClockTest.cpp)
  target_link_libraries(dsx-runtime-tests PRIVATE dsx_cpu dsx_options
    GTest::gmock GTest::gtest_main)

  add_library(dsx_test_kernels MODULE runtime/Kernels.cpp)
  add_dependencies(dsx-runtime-tests dsx_test_kernels)
  target_compile_definitions(dsx-runtime-tests PRIVATE
    DSX_TEST_KERNELS="$<TARGET_FILE:dsx_test_kernels>"
    DSX_TEST_PTX="${CMAKE_CURRENT_SOURCE_DIR}/runtime/Kernels.ptx")

  # In a unity build, their helpers' names would clash with those of other files.
  set_source_files_properties(
    runtime/BandsTest.cpp runtime/CudaTest.cpp runtime/ExpertsTest.cpp
    PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)

  add_test(NAME runtime COMMAND dsx-runtime-tests)
endif()

if(DSX_BUILD_COMPILER AND DSX_BUILD_RUNTIME)
  add_subdirectory(fuzz)
endif()

# pytest loads this before it runs programs for cuda:simulated.
add_library(dsx_gpu_simulator MODULE gpu/Simulator.cpp)

# The driver, NCCL and a device for PyTorch, on the host.
if(DSX_HAS_CUDA)
  add_library(dsx_gpu_doubles SHARED
    gpu/doubles/Driver.cpp gpu/doubles/Machine.cpp gpu/doubles/Nccl.cpp
    gpu/doubles/PtxArithmetic.cpp gpu/doubles/PtxInterpreter.cpp
    gpu/doubles/PtxParser.cpp gpu/doubles/TorchAttention.cpp
    gpu/doubles/TorchDevice.cpp gpu/doubles/TorchOps.cpp gpu/doubles/Wires.cpp)
  target_link_libraries(dsx_gpu_doubles PRIVATE
    dsx_nvidia_headers dsx_torch dsx_transport)
  target_link_options(dsx_gpu_doubles PRIVATE LINKER:--exclude-libs,ALL)
  set_target_properties(dsx_gpu_doubles PROPERTIES UNITY_BUILD OFF)
  set_source_files_properties(gpu/doubles/PtxArithmetic.cpp PROPERTIES
    COMPILE_OPTIONS -frounding-math)

  target_sources(dsx-runtime-tests PRIVATE runtime/CudaTest.cpp)
  target_link_libraries(dsx-runtime-tests PRIVATE dsx_cuda dsx_gpu_doubles)
  target_compile_definitions(dsx-runtime-tests PRIVATE
    DSX_GPU_DOUBLES="$<TARGET_FILE:dsx_gpu_doubles>")
endif()
