# Defaults for the compiler and its cache, so that `pip install` builds as the
# scripts do. It is included before project().

if(NOT CMAKE_CXX_COMPILER AND NOT DEFINED ENV{CXX})
  find_program(DSX_CLANG clang-22)
  find_program(DSX_CLANGXX clang++-22)
  if(DSX_CLANG AND DSX_CLANGXX)
    set(CMAKE_C_COMPILER ${DSX_CLANG})
    set(CMAKE_CXX_COMPILER ${DSX_CLANGXX})
  endif()
endif()

# Paths relative to the checkout let every clone hit the same cache.
find_program(DSX_CCACHE ccache)
if(DSX_CCACHE AND NOT CMAKE_CXX_COMPILER_LAUNCHER)
  set(CMAKE_CXX_COMPILER_LAUNCHER
    env CCACHE_BASEDIR=${CMAKE_SOURCE_DIR} ${DSX_CCACHE})
endif()

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "The kind of build")
endif()
