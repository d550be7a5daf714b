# The fuzzers. scripts/fuzz links them with libFuzzer. Other builds link them
# with a driver that makes the same few edits on every run.

add_executable(dsx-fuzz-model ModelFuzzer.cpp)
target_link_libraries(dsx-fuzz-model PRIVATE dsx_dialect dsx_mlir_libraries)

add_executable(dsx-fuzz-program ProgramFuzzer.cpp)
target_link_libraries(dsx-fuzz-program PRIVATE dsx_executor)
# Plans use nothing of libtorch, which is slow to load.
target_link_options(dsx-fuzz-program PRIVATE LINKER:--as-needed)

if(DSX_LIBFUZZER)
  target_link_options(dsx-fuzz-model PRIVATE -fsanitize=fuzzer)
  target_link_options(dsx-fuzz-program PRIVATE -fsanitize=fuzzer)
  return()
endif()

add_library(dsx_seeded_edits OBJECT SeededEdits.cpp)
target_link_libraries(dsx-fuzz-model PRIVATE dsx_seeded_edits)
target_link_libraries(dsx-fuzz-program PRIVATE dsx_seeded_edits)

set(example ${PROJECT_SOURCE_DIR}/examples/model.mlir)
add_test(NAME fuzz-model COMMAND dsx-fuzz-model 500 ${example}
  ${PROJECT_SOURCE_DIR}/test/lit/dialect/syntax.mlir
  ${PROJECT_SOURCE_DIR}/test/lit/dialect/splits.mlir)

if(TARGET dsx-opt)
  add_test(NAME fuzz-seed COMMAND
    dsx-opt --zero3 --pp=2 --emit=program ${example} -o seed.dsx)
  add_test(NAME fuzz-program COMMAND dsx-fuzz-program 1000 seed.dsx)
  set_tests_properties(fuzz-seed PROPERTIES FIXTURES_SETUP seed)
  set_tests_properties(fuzz-program PROPERTIES FIXTURES_REQUIRED seed)
endif()
