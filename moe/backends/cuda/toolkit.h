// The compilers that may build the CUDA back end. cmake/cuda.cmake tries each on this file.
#pragma once

static_assert(__CUDACC_VER_MAJOR__ == 13, "pymoe needs CUDA 13");
static_assert(__CUDACC_VER_MINOR__ != 2 || __CUDACC_VER_BUILD__ >= 86,
              "nvcc of CUDA 13.2.0 and 13.2.1 miscompiles the kernels for IQ1_S, IQ2_S and IQ3_S: use 13.2.2 or later");
