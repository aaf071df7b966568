# What a build for Windows links with, and the libraries that its wheel must bring along. See also mingw.cmake.
if(PYMOE_CUDA STREQUAL ON)
    message(FATAL_ERROR "CUDA on Windows needs Microsoft's compiler, and this build uses GCC.")
endif()
set(GGML_CUDA OFF CACHE BOOL "" FORCE)
set(GGML_OPENMP OFF CACHE BOOL "" FORCE)  # libgomp sleeps at every barrier there, and ggml's own threads spin
set(CMAKE_SHARED_LIBRARY_PREFIX "")
# MinGW's own destructors for thread_local. Those of this libstdc++ run twice for the thread that ends the process.
# A program must have none, since Windows tells it of a thread's end only after libgcc has freed them.
add_link_options("$<$<NOT:$<STREQUAL:$<TARGET_PROPERTY:TYPE>,EXECUTABLE>>:LINKER:--undefined=__cxa_thread_atexit;-lmingw32>")

set(fetched ${PYMOE_CACHE}/windows/libraries)
require_tools(${fetched} --windows openssl=3)
set(OPENSSL_INCLUDE_DIR ${fetched}/Library/include CACHE PATH "")
set(LIB_EAY ${fetched}/Library/lib/libcrypto.lib CACHE FILEPATH "")
set(SSL_EAY ${fetched}/Library/lib/libssl.lib CACHE FILEPATH "")
set(PYMOE_RUNTIME_FILES libcrypto-3-x64.dll libssl-3-x64.dll vcruntime140.dll)
list(TRANSFORM PYMOE_RUNTIME_FILES PREPEND ${fetched}/Library/bin/)
list(APPEND PYMOE_RUNTIME_FILES ${PYMOE_MINGW_RUNTIME})
set(PYMOE_RUNTIME_LICENSES ${fetched}/licenses/openssl ${fetched}/licenses/vc14_runtime ${PYMOE_MINGW}/share/licenses/gcc-libs)

if(PYMOE_VULKAN)
    set(vulkan ${PYMOE_CACHE}/toolchain)
    require_tools(${vulkan} ${PYMOE_VULKAN_TOOLS})
    require_tools(${PYMOE_CACHE}/windows/spirv spirv-headers)  # the system's lie among Linux's headers
    set(Vulkan_GLSLC_EXECUTABLE ${vulkan}/bin/glslc CACHE FILEPATH "")
    set(Vulkan_INCLUDE_DIR ${vulkan}/include CACHE PATH "")
    set(SPIRV-Headers_DIR ${PYMOE_CACHE}/windows/spirv/share/cmake/SPIRV-Headers CACHE PATH "")
    # The loader comes with the GPU's driver, so only its names are needed.
    set(Vulkan_LIBRARY ${PROJECT_BINARY_DIR}/libvulkan-1.a CACHE FILEPATH "")
    if(NOT EXISTS ${Vulkan_LIBRARY})
        file(STRINGS ${Vulkan_INCLUDE_DIR}/vulkan/vulkan_core.h calls REGEX "VKAPI_CALL vk")
        list(TRANSFORM calls REPLACE ".*VKAPI_CALL (vk[A-Za-z0-9]+).*" "\\1\n")
        file(WRITE ${PROJECT_BINARY_DIR}/vulkan-1.def "LIBRARY vulkan-1.dll\nEXPORTS\n" ${calls})
        execute_process(COMMAND ${CMAKE_DLLTOOL} -d ${PROJECT_BINARY_DIR}/vulkan-1.def -l ${Vulkan_LIBRARY}
                        COMMAND_ERROR_IS_FATAL ANY)
    endif()
endif()
