# Looks for the headers of the CUDA driver and of NCCL, and sets DSX_HAS_CUDA.
# Nothing is linked: the runtime loads both libraries when it meets a GPU.

option(DSX_WITH_CUDA "Build the CUDA back end if its headers are found" ON)

# PyTorch's CUDA builds install both headers beside it, at matching versions.
file(GLOB beside_torch ${DSX_TORCH_DIR}/../nvidia/*/include)
file(GLOB conda_toolkit ${DSX_CONDA_INCLUDE}/../targets/*/include)
set(toolkits ${DSX_CONDA_INCLUDE} ${conda_toolkit} $ENV{CUDA_HOME}/include
             $ENV{CUDA_PATH}/include /usr/local/cuda/include)
find_file(DSX_CUDA_HEADER cuda.h HINTS ${beside_torch} ${toolkits})
find_file(DSX_NCCL_HEADER nccl.h HINTS ${beside_torch} ${toolkits})

if(NOT (DSX_WITH_CUDA AND DSX_CUDA_HEADER AND DSX_NCCL_HEADER))
  set(DSX_HAS_CUDA OFF)
  if(DSX_WITH_CUDA)
    message(WARNING "cuda.h or nccl.h was not found, so this build of dsx will "
                    "run only on the CPU. Set CUDA_HOME to a toolkit with NCCL.")
  endif()
  return()
endif()
set(DSX_HAS_CUDA ON)

# nccl.h includes the CUDA runtime's headers, which only a whole toolkit has, for
# the sake of two types and a macro.
set(folder ${PROJECT_BINARY_DIR}/nvidia)
file(CONFIGURE OUTPUT ${folder}/cuda_runtime.h
     CONTENT "typedef struct CUstream_st *cudaStream_t;
typedef struct CUevent_st *cudaEvent_t;\n")
file(CONFIGURE OUTPUT ${folder}/cuda_fp16.h
     CONTENT "#define __CUDA_BF16_TYPES_EXIST__\n")
file(CREATE_LINK ${DSX_CUDA_HEADER} ${folder}/cuda.h SYMBOLIC)
file(CREATE_LINK ${DSX_NCCL_HEADER} ${folder}/nccl.h SYMBOLIC)
add_library(dsx_nvidia_headers INTERFACE)
target_include_directories(dsx_nvidia_headers SYSTEM INTERFACE ${folder})
target_compile_definitions(dsx_nvidia_headers INTERFACE DSX_HAS_CUDA)
