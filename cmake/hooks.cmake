# Adds our sources to upstream's targets, so that the patches need only call them.
set(moe ${PROJECT_SOURCE_DIR}/moe)
set(ggml_src ${PYMOE_LLAMA_DIR}/ggml/src)

# Only the patched files get our include path; changing the others' flags would rebuild them all.
function(see_moe target)
    set_property(SOURCE ${ARGN} TARGET_DIRECTORY ${target} APPEND PROPERTY INCLUDE_DIRECTORIES ${moe})
endfunction()

see_moe(ggml-base ${ggml_src}/ggml-cpu/ggml-cpu.c ${ggml_src}/ggml-cpu/repack.cpp)
see_moe(ggml-vulkan ${ggml_src}/ggml-vulkan/ggml-vulkan.cpp ${moe}/backend/vulkan_handover.cpp)
target_sources(ggml-vulkan PRIVATE ${moe}/backend/vulkan_handover.cpp)
set_property(SOURCE ${moe}/backend/vulkan_handover.cpp TARGET_DIRECTORY ggml-vulkan
             PROPERTY COMPILE_OPTIONS ${MOE_WARNINGS} -isystem ${ggml_src}/ggml-vulkan -isystem ${ggml_src})

file(GLOB glue CONFIGURE_DEPENDS ${moe}/glue/*.cpp)
add_library(moe-glue OBJECT ${glue})
set_target_properties(moe-glue PROPERTIES CXX_VISIBILITY_PRESET hidden)
target_compile_options(moe-glue PRIVATE ${MOE_WARNINGS})
target_compile_definitions(moe-glue PRIVATE LLAMA_SHARED GGML_SHARED)
target_include_directories(moe-glue SYSTEM PRIVATE ${PYMOE_LLAMA_DIR}/src ${PYMOE_LLAMA_DIR}/include ${PYMOE_LLAMA_DIR}/ggml/include)
target_link_libraries(moe-glue PRIVATE moe-core)
target_link_libraries(llama PRIVATE moe-glue moe-core)

see_moe(llama ${PYMOE_LLAMA_DIR}/src/llama.cpp ${PYMOE_LLAMA_DIR}/src/llama-model.cpp ${PYMOE_LLAMA_DIR}/src/llama-graph.cpp
        ${PYMOE_LLAMA_DIR}/src/llama-context.cpp)
see_moe(llama-common ${PYMOE_LLAMA_DIR}/common/common.cpp)
set(server ${PYMOE_LLAMA_DIR}/tools/server)
see_moe(server-context ${server}/server.cpp ${server}/server-context.cpp ${server}/server-queue.cpp)
