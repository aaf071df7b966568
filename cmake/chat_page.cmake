# llama-server's chat page, built from the pinned source. It needs a newer Node.js than most distributions have.
set(PYMOE_CHAT_PAGE ON CACHE STRING "Build llama-server's chat page: ON, OFF, or REQUIRED to fail without it")
set(LLAMA_BUILD_UI OFF CACHE BOOL "" FORCE)
if(NOT PYMOE_CHAT_PAGE)
    return()
endif()

set(page ${PROJECT_BINARY_DIR}/ui/apps/chat)
if(NOT EXISTS ${page}/dist/index.html)
    set(path $ENV{PATH})
    execute_process(COMMAND sh -c "npm --version >/dev/null && node -p process.versions.node" OUTPUT_VARIABLE node ERROR_QUIET)
    if(NOT node VERSION_GREATER_EQUAL 22.17)
        fetch_tools(${PYMOE_CACHE}/node "nodejs>=24")
        set(path ${PYMOE_CACHE}/node/bin:${path})
    endif()
    file(MAKE_DIRECTORY ${page})
    execute_process(COMMAND ${CMAKE_COMMAND} -E env "PATH=${path}" ${CMAKE_COMMAND} -DBUILD_UI=ON -DLLAMA_BUILD_NUMBER=0
                            -DUI_SOURCE_DIR=${PYMOE_LLAMA_DIR}/ui/apps/chat -DUI_BINARY_DIR=${page}
                            -DLLAMA_SOURCE_DIR=${PYMOE_LLAMA_DIR} -P ${PYMOE_LLAMA_DIR}/scripts/ui-assets.cmake)
endif()
if(EXISTS ${page}/dist/index.html)
    set(LLAMA_BUILD_UI ON CACHE BOOL "" FORCE)  # upstream's own step now finds it up to date, and embeds it
elseif(PYMOE_CHAT_PAGE STREQUAL "REQUIRED")
    message(FATAL_ERROR "The chat page could not be built. It needs Node.js 22.17, and npm's packages.")
else()
    message(WARNING "The chat page could not be built, so llama-server will have its API alone. It needs Node.js 22.17.")
endif()
