# Finds what the Vulkan backend needs, or says what to install.
if(NOT PYMOE_VULKAN)
    return()
endif()

find_package(Vulkan QUIET COMPONENTS glslc)
if(NOT Vulkan_LIBRARY OR NOT Vulkan_INCLUDE_DIR OR NOT Vulkan_GLSLC_EXECUTABLE)
    message(FATAL_ERROR "pymoe needs the Vulkan loader, its headers and glslc. On Debian or Ubuntu: sudo apt-get install "
                        "libvulkan-dev glslc spirv-headers. To do without a GPU: -C cmake.define.PYMOE_VULKAN=OFF")
endif()

execute_process(
    COMMAND ${Vulkan_GLSLC_EXECUTABLE} -o - -fshader-stage=compute --target-env=vulkan1.3
            ${PYMOE_LLAMA_DIR}/ggml/src/ggml-vulkan/vulkan-shaders/feature-tests/integer_dot.comp
    RESULT_VARIABLE glslc_is_old OUTPUT_QUIET ERROR_QUIET)
set(headers_are_old FALSE)
if(Vulkan_VERSION VERSION_LESS 1.3.275)
    set(headers_are_old TRUE)
endif()

set(toolchain ${PYMOE_CACHE}/toolchain)
if(glslc_is_old OR headers_are_old)
    fetch_tools(${toolchain} ${PYMOE_VULKAN_TOOLS})
endif()
if((glslc_is_old OR headers_are_old) AND EXISTS ${toolchain}/complete)
    set(Vulkan_GLSLC_EXECUTABLE ${toolchain}/bin/glslc CACHE FILEPATH "" FORCE)
    set(Vulkan_INCLUDE_DIR ${toolchain}/include CACHE PATH "" FORCE)
    set_target_properties(Vulkan::Vulkan PROPERTIES INTERFACE_INCLUDE_DIRECTORIES ${toolchain}/include)
elseif(headers_are_old)
    message(FATAL_ERROR "The Vulkan headers are ${Vulkan_VERSION}, 1.3.275 is needed, and conda-forge's could not be "
                        "fetched. Install the Vulkan SDK and set VULKAN_SDK.")
elseif(glslc_is_old)
    message(WARNING "glslc is too old for integer dot products and cooperative matrices: GPUs will be slower.")
endif()
