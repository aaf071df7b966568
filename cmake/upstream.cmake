# Materialises the fork and adds the parts of it that we ship.
set(PYMOE_LLAMA_DIR ${PROJECT_SOURCE_DIR}/vendor/llama.cpp)
file(GLOB patches CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/patches/*.patch)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${patches} ${PROJECT_SOURCE_DIR}/vendor/pin.json)
# Through runpy, because a script's own folder would shadow the standard library.
execute_process(
    COMMAND ${Python_EXECUTABLE} -c "import runpy, sys; runpy.run_path(sys.argv[1], run_name='__main__')"
            ${PROJECT_SOURCE_DIR}/pymoe/fork.py
    COMMAND_ERROR_IS_FATAL ANY)
include(${CMAKE_CURRENT_LIST_DIR}/toolchain.cmake)

foreach(option BUILD_SHARED_LIBS GGML_VULKAN GGML_RPC GGML_BACKEND_DL GGML_CPU_ALL_VARIANTS LLAMA_BUILD_COMMON LLAMA_BUILD_TOOLS
        LLAMA_BUILD_SERVER LLAMA_OPENSSL)
    set(${option} ON CACHE BOOL "")
endforeach()
foreach(option GGML_NATIVE GGML_RPC_RDMA GGML_CCACHE LLAMA_USE_PREBUILT_UI LLAMA_BUILD_IS_DEV)
    set(${option} OFF CACHE BOOL "")
endforeach()
if(CMAKE_SYSTEM_PROCESSOR STREQUAL x86_64)
    set(GGML_CPU_VARIANTS x64 haswell alderlake icelake zen4)
elseif(CMAKE_SYSTEM_PROCESSOR STREQUAL aarch64)
    # Upstream's variants, each with the flag that it is built with. SME needs GCC 14.
    include(CheckCCompilerFlag)
    set(variants armv8.2_1 armv8.2_2 armv8.2_3 armv8.6_1 armv8.6_2 armv9.2_1 armv9.2_2)
    set(sve dotprod+fp16+sve)
    set(marches armv8.2-a+dotprod armv8.2-a+dotprod+fp16 armv8.2-a+${sve} armv8.6-a+${sve}+i8mm
        armv8.6-a+${sve}+i8mm+sve2 armv9.2-a+${sve}+i8mm+sme armv9.2-a+${sve}+i8mm+sve2+sme)
    set(GGML_CPU_VARIANTS armv8.0_1)
    foreach(variant march IN ZIP_LISTS variants marches)
        string(MAKE_C_IDENTIFIER PYMOE_BUILDS_${variant} builds)
        check_c_compiler_flag(-march=${march} ${builds})
        if(${builds})
            list(APPEND GGML_CPU_VARIANTS ${variant})
        endif()
    endforeach()
endif()
file(READ ${PROJECT_SOURCE_DIR}/vendor/pin.json pin)
string(JSON LLAMA_BUILD_COMMIT GET ${pin} commit)
set(LLAMA_BUILD_NUMBER 0)
include(${CMAKE_CURRENT_LIST_DIR}/chat_page.cmake)
add_subdirectory(${PYMOE_LLAMA_DIR} llama.cpp EXCLUDE_FROM_ALL)
