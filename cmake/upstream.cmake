# Materialises the fork and adds the parts of it that we ship.
set(PYMOE_LLAMA_DIR ${PROJECT_SOURCE_DIR}/vendor/llama.cpp)
#PREPARE
include(${CMAKE_CURRENT_LIST_DIR}/toolchain.cmake)

foreach(option BUILD_SHARED_LIBS GGML_VULKAN GGML_BACKEND_DL GGML_CPU_ALL_VARIANTS LLAMA_BUILD_COMMON LLAMA_BUILD_TOOLS
        LLAMA_BUILD_SERVER LLAMA_OPENSSL)
    set(${option} ON CACHE BOOL "")
endforeach()
foreach(option GGML_NATIVE GGML_CCACHE LLAMA_USE_PREBUILT_UI LLAMA_BUILD_IS_DEV)
    set(${option} OFF CACHE BOOL "")
endforeach()
if(CMAKE_SYSTEM_PROCESSOR STREQUAL x86_64)
    set(GGML_CPU_VARIANTS x64 haswell alderlake icelake zen4)
endif()
set(LLAMA_BUILD_COMMIT f5e6915c2)
set(LLAMA_BUILD_NUMBER 0)
add_subdirectory(${PYMOE_LLAMA_DIR} llama.cpp EXCLUDE_FROM_ALL)
