# The C++ unit tests.

find_package(GTest REQUIRED)

if(DSX_BUILD_COMPILER)
  add_executable(dsx-pass-tests passes/ScheduleTest.cpp planner/ForecastTest.cpp)
  target_link_libraries(dsx-pass-tests PRIVATE dsx_forecast dsx_schedules
    GTest::gmock GTest::gtest_main)
  add_test(NAME passes COMMAND dsx-pass-tests)
endif()

if(DSX_BUILD_RUNTIME)
  # One executable, since loading libtorch takes longer than the tests do.
  add_executable(dsx-runtime-tests
    runtime/ArenaPlannerTest.cpp runtime/AttentionTest.cpp
    runtime/Devices.cpp runtime/ExchangeTest.cpp runtime/ExecutableTest.cpp
    runtime/ExpertsTest.cpp runtime/LoopbackGroup.cpp
    runtime/MappedTensorTest.cpp runtime/MeasurementsTest.cpp
    runtime/OffloadTest.cpp runtime/OptionsTest.cpp
    runtime/ProgramBuilder.cpp runtime/ProgramFileTest.cpp
    runtime/TransportTest.cpp)
  target_link_libraries(dsx-runtime-tests PRIVATE dsx_cpu dsx_options
    GTest::gmock GTest::gtest_main)

  add_library(dsx_test_kernels MODULE runtime/Kernels.cpp)
  add_dependencies(dsx-runtime-tests dsx_test_kernels)
  target_compile_definitions(dsx-runtime-tests PRIVATE
    DSX_TEST_KERNELS="$<TARGET_FILE:dsx_test_kernels>"
    DSX_TEST_PTX="${CMAKE_CURRENT_SOURCE_DIR}/runtime/Kernels.ptx")

  add_test(NAME runtime COMMAND dsx-runtime-tests)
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
  set_source_files_properties(gpu/doubles/PtxArithmetic.cpp PROPERTIES
    COMPILE_OPTIONS -frounding-math)

  target_sources(dsx-runtime-tests PRIVATE runtime/CudaTest.cpp)
  target_link_libraries(dsx-runtime-tests PRIVATE dsx_cuda dsx_gpu_doubles)
  target_compile_definitions(dsx-runtime-tests PRIVATE
    DSX_GPU_DOUBLES="$<TARGET_FILE:dsx_gpu_doubles>")
endif()
