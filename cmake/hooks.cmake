# Adds our sources to upstream's targets, so that the patches need only call them.
set(moe ${PROJECT_SOURCE_DIR}/moe)
set(ggml_src ${PYMOE_LLAMA_DIR}/ggml/src)

# Only the patched files get our include path; changing the others' flags would rebuild them all.
function(see_moe target)
    set_property(SOURCE ${ARGN} TARGET_DIRECTORY ${target} APPEND PROPERTY INCLUDE_DIRECTORIES ${moe})
endfunction()

# What runs inside ggml's own libraries.
set(stream_table ${moe}/ggml/stream_table.cpp)
set(in_vulkan ${moe}/ggml/vulkan_handover.cpp ${moe}/ggml/vulkan_copy_queue.cpp)
target_sources(ggml-base PRIVATE ${stream_table})
target_sources(ggml-vulkan PRIVATE ${in_vulkan})
see_moe(ggml-base ${ggml_src}/ggml-cpu/ggml-cpu.c ${ggml_src}/ggml-cpu/repack.cpp ${ggml_src}/ggml-backend.cpp
        ${stream_table})
see_moe(ggml-vulkan ${ggml_src}/ggml-vulkan/ggml-vulkan.cpp ${in_vulkan})
set_property(SOURCE ${stream_table} TARGET_DIRECTORY ggml-base PROPERTY COMPILE_OPTIONS ${MOE_WARNINGS})
set_property(SOURCE ${in_vulkan} TARGET_DIRECTORY ggml-vulkan
             PROPERTY COMPILE_OPTIONS ${MOE_WARNINGS} -isystem ${ggml_src}/ggml-vulkan -isystem ${ggml_src})

set(rpc ${ggml_src}/ggml-rpc)
see_moe(ggml-rpc ${rpc}/ggml-rpc.cpp ${rpc}/transport.cpp)
set_property(SOURCE ${rpc}/ggml-rpc.cpp TARGET_DIRECTORY ggml-rpc PROPERTY COMPILE_OPTIONS -fno-access-control)

# The streamer for any ggml graph.
file(GLOB on_ggml CONFIGURE_DEPENDS ${moe}/ggml/*.cpp)
list(REMOVE_ITEM on_ggml ${stream_table} ${in_vulkan})
add_library(moe-ggml STATIC ${on_ggml})
target_include_directories(moe-ggml SYSTEM PRIVATE ${ggml_src})
target_link_libraries(moe-ggml PUBLIC moe-core ggml)

file(GLOB in_llama CONFIGURE_DEPENDS ${moe}/llama/*.cpp ${moe}/llama/workers/*.cpp ${moe}/api/*.cpp)
add_library(moe-llama OBJECT ${in_llama})
target_compile_definitions(moe-llama PRIVATE LLAMA_SHARED)
target_include_directories(moe-llama SYSTEM PRIVATE ${PYMOE_LLAMA_DIR}/src ${PYMOE_LLAMA_DIR}/include ${PYMOE_LLAMA_DIR}/vendor)
set_property(SOURCE ${moe}/llama/memory_mark.cpp ${moe}/llama/sequence_state.cpp
             PROPERTY COMPILE_OPTIONS -fno-access-control)
# A server and its workers must agree on upstream's graphs and on every message.
set(agreed "")
foreach(file ${PROJECT_SOURCE_DIR}/vendor/pin.json ${moe}/ggml/rpc_wire.h ${moe}/llama/workers/protocol.h ${moe}/base/stats.h)
    file(READ ${file} text)
    string(SHA256 agreed "${agreed}${text}")
endforeach()
string(SUBSTRING ${agreed} 0 8 agreed)
set_property(SOURCE ${moe}/llama/workers/protocol.cpp
             PROPERTY COMPILE_DEFINITIONS PYMOE_PROTOCOL_VERSION="${SKBUILD_PROJECT_VERSION}+${agreed}")
target_link_libraries(moe-llama PRIVATE moe-ggml)
target_link_libraries(llama PRIVATE moe-llama moe-ggml)

foreach(target moe-ggml moe-llama)
    set_target_properties(${target} PROPERTIES CXX_VISIBILITY_PRESET hidden)
    target_compile_options(${target} PRIVATE ${MOE_WARNINGS})
    target_include_directories(${target} SYSTEM PRIVATE ${PYMOE_LLAMA_DIR}/ggml/include)
endforeach()

see_moe(llama ${PYMOE_LLAMA_DIR}/src/llama.cpp ${PYMOE_LLAMA_DIR}/src/llama-model.cpp ${PYMOE_LLAMA_DIR}/src/llama-graph.cpp
        ${PYMOE_LLAMA_DIR}/src/llama-context.cpp ${PYMOE_LLAMA_DIR}/src/llama-batch.cpp
        ${PYMOE_LLAMA_DIR}/src/llama-model-loader.cpp)
see_moe(llama-common ${PYMOE_LLAMA_DIR}/common/common.cpp)
set(server ${PYMOE_LLAMA_DIR}/tools/server)
see_moe(server-context ${server}/server.cpp ${server}/server-context.cpp ${server}/server-chat.cpp
        ${server}/server-common.cpp ${server}/server-queue.cpp)

file(GLOB in_server CONFIGURE_DEPENDS ${moe}/server/*.cpp)
add_library(moe-server STATIC ${in_server})
target_compile_options(moe-server PRIVATE ${MOE_WARNINGS})
target_include_directories(moe-server SYSTEM PRIVATE ${server} ${PYMOE_LLAMA_DIR}/tools/mtmd ${PYMOE_LLAMA_DIR}/common
                           ${PYMOE_LLAMA_DIR}/vendor ${PYMOE_LLAMA_DIR}/vendor/hash/xxhash)
target_link_libraries(moe-server PRIVATE moe-core llama-common mtmd server-context)
target_link_libraries(server-context PRIVATE $<LINK_ONLY:moe-server>)

add_executable(pymoe-download ${moe}/programs/download.cpp)
target_compile_options(pymoe-download PRIVATE ${MOE_WARNINGS})
target_include_directories(pymoe-download SYSTEM PRIVATE ${PYMOE_LLAMA_DIR}/common ${PYMOE_LLAMA_DIR}/vendor)
target_link_libraries(pymoe-download PRIVATE llama-common)

add_executable(pymoe-worker ${moe}/programs/worker.cpp)
target_compile_options(pymoe-worker PRIVATE ${MOE_WARNINGS})
target_include_directories(pymoe-worker PRIVATE ${moe})
target_link_libraries(pymoe-worker PRIVATE llama)
