# Decides whether the CUDA back end is built, and with which toolkit. The hooks need CUDA 13, as do NVIDIA's wheels.
set(wanted ${PYMOE_CUDA})
set(GGML_CUDA OFF CACHE BOOL "" FORCE)
if(NOT wanted)
    return()
endif()

set(has_card FALSE)
execute_process(COMMAND nvidia-smi --query-gpu=compute_cap --format=csv,noheader
                OUTPUT_VARIABLE cards RESULT_VARIABLE no_driver ERROR_QUIET)
string(REPLACE "." "" cards "${cards}")
string(REGEX MATCHALL "[0-9]+" cards "${cards}")
list(FILTER cards INCLUDE REGEX "^(75|[89].|1..)$")  # CUDA 13 begins with Turing
if(NOT no_driver AND cards)
    set(has_card TRUE)
elseif(wanted STREQUAL AUTO)
    return()
endif()

find_package(CUDAToolkit 13 QUIET)
if(NOT TARGET CUDA::cublas OR NOT TARGET CUDA::cuda_driver OR NOT CUDAToolkit_NVCC_EXECUTABLE)
    if(wanted STREQUAL AUTO)
        message(WARNING "There is an NVIDIA card, but no CUDA 13 toolkit, so CUDA is left out.")
        return()
    endif()
    message(FATAL_ERROR "The CUDA back end needs nvcc 13 with cuBLAS. docs/install.md says where to get them.")
endif()

set(GGML_CUDA ON CACHE BOOL "" FORCE)
set(CMAKE_CUDA_COMPILER ${CUDAToolkit_NVCC_EXECUTABLE} CACHE FILEPATH "")
if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES)
    # The RTX 20, 30, 40 and 50 series. Any other card since Turing compiles the nearest of these when it starts.
    set(CMAKE_CUDA_ARCHITECTURES 75-real 80-virtual 86-real 89-real 120a-real)
    if(has_card AND NOT PYMOE_CUDA_ALONE)
        list(REMOVE_DUPLICATES cards)
        set(CMAKE_CUDA_ARCHITECTURES ${cards})
    endif()
endif()
