# Tools that the system lacks come from conda-forge, once, into the user's cache.
if(DEFINED ENV{XDG_CACHE_HOME})
    set(PYMOE_CACHE $ENV{XDG_CACHE_HOME}/pymoe)
else()
    set(PYMOE_CACHE $ENV{HOME}/.cache/pymoe)
endif()
# With an older optimizer, glslc accepts extensions that it then fails to compile.
set(PYMOE_VULKAN_TOOLS "shaderc>=2026.3" "spirv-tools>=2026.4" "libvulkan-headers>=1.4")

function(fetch_tools folder)
    if(NOT EXISTS ${folder}/complete)
        message(STATUS "Fetching ${ARGN} from conda-forge into ${folder}")
        execute_process(COMMAND ${Python_EXECUTABLE} ${CMAKE_CURRENT_FUNCTION_LIST_DIR}/fetch_tools.py ${folder} ${ARGN})
    endif()
endfunction()

function(require_tools folder)
    fetch_tools(${folder} ${ARGN})
    if(NOT EXISTS ${folder}/complete)
        message(FATAL_ERROR "${ARGN} could not be fetched from conda-forge.")
    endif()
endfunction()
