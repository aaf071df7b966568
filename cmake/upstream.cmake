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
file(READ ${PROJECT_SOURCE_DIR}/vendor/pin.json pin)
string(JSON LLAMA_BUILD_COMMIT GET ${pin} commit)
set(LLAMA_BUILD_NUMBER 0)
include(${CMAKE_CURRENT_LIST_DIR}/chat_page.cmake)
add_subdirectory(${PYMOE_LLAMA_DIR} llama.cpp EXCLUDE_FROM_ALL)
