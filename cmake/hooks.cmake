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
