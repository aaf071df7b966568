# Decides whether the CUDA back end is built, and with which toolkit. The hooks need CUDA 13, as do NVIDIA's wheels.
set(GGML_CUDA OFF CACHE BOOL "" FORCE)
if(NOT PYMOE_CUDA)
    return()
endif()

execute_process(COMMAND nvidia-smi --query-gpu=compute_cap --format=csv,noheader OUTPUT_VARIABLE cards ERROR_QUIET)
string(REGEX MATCHALL "[0-9]+\\.[0-9]\n" cards "${cards}")
list(TRANSFORM cards REPLACE "[.\n]" "")
list(FILTER cards INCLUDE REGEX "^(75|[89].|1..)$")  # CUDA 13 begins with Turing
list(REMOVE_DUPLICATES cards)
find_program(nvcc nvcc HINTS ${CUDAToolkit_ROOT}/bin $ENV{CUDAToolkit_ROOT}/bin PATHS /usr/local/cuda/bin NO_CACHE)
if(PYMOE_CUDA STREQUAL AUTO AND NOT (cards AND nvcc))
    return()
endif()

# Apart, because a search that fails leaves its half of a toolkit in the cache.
execute_process(
    COMMAND ${nvcc} -include cublas_v2.h -include nvml.h -x cu -c ${PROJECT_SOURCE_DIR}/moe/backends/cuda/toolkit.h -o /dev/null
    RESULT_VARIABLE unsuitable OUTPUT_QUIET ERROR_VARIABLE objection)
if(unsuitable AND PYMOE_CUDA STREQUAL AUTO)
    message(WARNING "CUDA is left out, and PYMOE_CUDA=ON fetches a toolkit that will do. ${nvcc} says: ${objection}")
    return()
elseif(unsuitable)
    set(CUDAToolkit_ROOT ${PYMOE_CACHE}/cuda)
    fetch_tools(${CUDAToolkit_ROOT} "cuda-version=13.0" cuda-nvcc-impl cuda-driver-dev libcublas-dev)
    fetch_tools(${PYMOE_CACHE}/nvml "cuda-nvml-dev>=13")  # only for its header, of which any version will do
    if(NOT EXISTS ${CUDAToolkit_ROOT}/complete OR NOT EXISTS ${PYMOE_CACHE}/nvml/complete)
        message(FATAL_ERROR "The CUDA back end needs the CUDA 13 toolkit, and conda-forge's could not be fetched.")
    endif()
    file(GLOB nvml_header ${PYMOE_CACHE}/nvml/targets/*/include/nvml.h)
    file(GLOB headers ${CUDAToolkit_ROOT}/targets/*/include)
    file(COPY ${nvml_header} DESTINATION ${headers})
    set(nvcc ${CUDAToolkit_ROOT}/bin/nvcc)
endif()

set(GGML_CUDA ON CACHE BOOL "" FORCE)
set(CMAKE_CUDA_COMPILER ${nvcc} CACHE FILEPATH "")
if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND cards AND NOT PYMOE_CUDA_ALONE)
    set(CMAKE_CUDA_ARCHITECTURES ${cards})
elseif(NOT DEFINED CMAKE_CUDA_ARCHITECTURES)
    # The RTX 20, 30, 40 and 50 series. For any other card the driver compiles a virtual entry, which must be
    # the latest that is no later than the card: upstream's host code launches the kernels by that one's limits.
    set(CMAKE_CUDA_ARCHITECTURES 75-real 80-virtual 86-real 89-real 90-virtual 120a-real)
endif()
