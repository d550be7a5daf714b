# Builds for scripts/sanitize and scripts/fuzz. They leave out dsx-opt and the
# binding, which would replace those in frontend/dsx.

set(DSX_SANITIZE "" CACHE STRING
    "What to pass to -fsanitize, such as address,undefined or thread")
option(DSX_LIBFUZZER "Link test/fuzz with libFuzzer (needs DSX_SANITIZE)" OFF)

if(DSX_LIBFUZZER AND NOT DSX_SANITIZE)
  message(FATAL_ERROR "DSX_LIBFUZZER needs DSX_SANITIZE, as scripts/fuzz sets it.")
endif()

if(DSX_SANITIZE)
  # Without NDEBUG, the headers of MLIR and Protobuf check casts and indices.
  set(CMAKE_CXX_FLAGS_RELEASE "-O1 -gline-tables-only -D_GLIBCXX_ASSERTIONS")
  add_compile_options(-fsanitize=${DSX_SANITIZE} -fno-sanitize-recover=all
                      -fno-omit-frame-pointer)
  add_link_options(-fsanitize=${DSX_SANITIZE})
endif()
if(DSX_LIBFUZZER)
  add_compile_options(-fsanitize=fuzzer-no-link)
endif()
