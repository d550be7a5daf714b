# Defaults for the compiler and its cache, so that `pip install` builds as the
# scripts do. It is included before project().

set(DSX_TOOLCHAIN "$ENV{DSX_TOOLCHAIN}" CACHE PATH
    "What scripts/toolchain has installed, if the system's is not to be used")

if(DSX_TOOLCHAIN)
  set(CMAKE_C_COMPILER ${DSX_TOOLCHAIN}/bin/clang)
  set(CMAKE_CXX_COMPILER ${DSX_TOOLCHAIN}/bin/clang++)
  list(PREPEND CMAKE_PREFIX_PATH ${DSX_TOOLCHAIN} ${DSX_TOOLCHAIN}/protobuf)
  # The compiler's own defaults would leave the toolchain's path in every binary.
  foreach(language C CXX)
    set(CMAKE_${language}_FLAGS_INIT "--no-default-config")
  endforeach()
  file(GLOB CMAKE_SYSROOT ${DSX_TOOLCHAIN}/*-conda-linux-gnu/sysroot)
  # PyTorch has loaded the system's libstdc++ before dsx, however old that is. So
  # link with the oldest that PyTorch supports, and take what it lacks from the
  # compiler's archive, as Red Hat's toolsets do for manylinux.
  file(GLOB archive ${DSX_TOOLCHAIN}/lib/gcc/*/*/libstdc++.a)
  set(CMAKE_CXX_STANDARD_LIBRARIES
    "-nostdlib++ ${DSX_TOOLCHAIN}/oldest/lib/libstdc++.so.6 ${archive}")
  foreach(kind EXE MODULE SHARED)
    set(CMAKE_${kind}_LINKER_FLAGS_INIT "-fuse-ld=lld -pthread \
-Wl,--allow-shlib-undefined,--exclude-libs,libstdc++.a")
  endforeach()
elseif(NOT CMAKE_CXX_COMPILER AND NOT DEFINED ENV{CXX})
  find_program(DSX_CLANG NAMES clang-22 clang)
  find_program(DSX_CLANGXX NAMES clang++-22 clang++)
  if(DSX_CLANG AND DSX_CLANGXX)
    execute_process(COMMAND ${DSX_CLANGXX} -dumpversion OUTPUT_VARIABLE version)
  endif()
  # Older ones lack parts of C++20.
  if(version VERSION_GREATER_EQUAL 17)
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
