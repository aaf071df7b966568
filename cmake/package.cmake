# What goes into the wheel: pymoe/_native holds the libraries, upstream's programs and the bindings.
set(native pymoe/_native)
if(PYMOE_CUDA_ALONE)
    add_custom_target(package-files ALL DEPENDS ggml-cuda)
    install(PROGRAMS $<TARGET_FILE:ggml-cuda> DESTINATION ${native})
    install(FILES ${PROJECT_SOURCE_DIR}/LICENSE DESTINATION ${SKBUILD_METADATA_DIR}/licenses)
    install(FILES ${PYMOE_LLAMA_DIR}/LICENSE DESTINATION ${SKBUILD_METADATA_DIR}/licenses RENAME LICENSE-llama.cpp)
    return()
endif()

set(programs llama-server llama-cli llama-bench llama-perplexity llama-quantize llama-gguf-split)
if(PYMOE_WORKERS)
    list(APPEND programs pymoe-worker)
endif()
set(libraries llama ggml ggml-base llama-common mtmd llama-server-impl llama-cli-impl llama-bench-impl
    llama-perplexity-impl llama-quantize-impl ${GGML_AVAILABLE_BACKENDS})

set(include ${PYMOE_LLAMA_DIR}/ggml/include)
set(headers ${PYMOE_LLAMA_DIR}/include/llama.h ${include}/ggml.h ${include}/ggml-alloc.h ${include}/ggml-backend.h
    ${include}/gguf.h ${PROJECT_SOURCE_DIR}/moe/include/pymoe.h)
add_custom_command(
    OUTPUT bindings.py
    COMMAND ${Python_EXECUTABLE} ${CMAKE_CURRENT_LIST_DIR}/generate_bindings.py bindings.py
            $<TARGET_FILE_NAME:llama>,$<TARGET_FILE_NAME:ggml>,$<TARGET_FILE_NAME:ggml-base>
            ${include} ${PYMOE_LLAMA_DIR}/include -- ${headers}
    DEPENDS ${headers} ${CMAKE_CURRENT_LIST_DIR}/generate_bindings.py
    VERBATIM)
add_custom_target(package-files ALL DEPENDS bindings.py ${programs} ${libraries})

foreach(target ${programs} ${libraries})
    install(PROGRAMS $<TARGET_FILE:${target}> DESTINATION ${native})
endforeach()
install(FILES ${PROJECT_BINARY_DIR}/bindings.py DESTINATION ${native})
install(FILES ${PYMOE_LLAMA_DIR}/LICENSE DESTINATION ${native}/licenses RENAME LICENSE-llama.cpp)
install(FILES ${PYMOE_LLAMA_DIR}/vendor/cpp-httplib/LICENSE DESTINATION ${native}/licenses RENAME LICENSE-cpp-httplib)
install(DIRECTORY ${PYMOE_LLAMA_DIR}/licenses DESTINATION ${native})

if(WIN32)
    foreach(program ${programs})
        add_inside(${program} ${moe}/platform/windows/program/long_paths.cpp)
        target_link_libraries(${program} PRIVATE ntdll)
    endforeach()
    if(PYMOE_WORKERS)  # which makes its arguments UTF-8
        target_sources(pymoe-worker PRIVATE $<TARGET_OBJECTS:llama-win-app-manifest-res>)
    endif()
    install(FILES ${PYMOE_RUNTIME_FILES} DESTINATION ${native})
    install(CODE "execute_process(COMMAND \"${CMAKE_STRIP}\" --strip-debug libstdc++-6.dll  # most of its size
                  WORKING_DIRECTORY \"\${CMAKE_INSTALL_PREFIX}/${native}\" COMMAND_ERROR_IS_FATAL ANY)")
    install(DIRECTORY ${PYMOE_RUNTIME_LICENSES} DESTINATION ${native}/licenses PATTERN *.DOCX EXCLUDE PATTERN *.RTF EXCLUDE)
    install(FILES /usr/share/common-licenses/GPL-3 DESTINATION ${native}/licenses/gcc-libs)
    # CUDA is not shipped, but all of its back end that needs no toolkit must go on compiling.
    add_library(cuda-handover OBJECT ${cuda_host})
    bind(cuda-handover ${ggml_src})
    target_link_libraries(cuda-handover PRIVATE moe-core)
endif()

# For the tests: upstream's writer of a tiny model per architecture, given enough experts to choose between.
if(PYMOE_TEST_TOOLS)
    set(upstream_writer ${PYMOE_LLAMA_DIR}/tests/test-llama-archs.cpp)
    file(READ ${upstream_writer} source)
    string(REPLACE "arch == LLM_ARCH_CLOVER_MOE ? 4 : 2))" "8))" source "${source}")
    string(REPLACE "dst[i] = 2.0f*i;" "dst[i] = 1e-4f*i;" source "${source}")  # a bias that leaves the router a say
    set(also_moe NEMOTRON_H_MOE GEMMA4 JAMBA GRANITE_HYBRID GRANITE_SWA DEEPSEEK2OCR NOMIC_BERT_MOE)  # it writes these dense
    list(JOIN also_moe ": case LLM_ARCH_" cases)
    string(REPLACE "case LLM_ARCH_K2_HORIZON:\n            return true" "case LLM_ARCH_K2_HORIZON: case LLM_ARCH_${cases}: return true"
           source "${source}")
    string(REPLACE "if (arch == LLM_ARCH_MUSE_SPARK) {"
           "if (arch == LLM_ARCH_NEMOTRON_H_MOE) ms.add_kv(LLM_KV_MOE_LATENT_SIZE, n_embd/2); if (arch == LLM_ARCH_MUSE_SPARK) {"
           source "${source}")
    file(WRITE ${PROJECT_BINARY_DIR}/write-architectures.in "${source}")
    file(COPY_FILE ${PROJECT_BINARY_DIR}/write-architectures.in ${PROJECT_BINARY_DIR}/write-architectures.cpp ONLY_IF_DIFFERENT)
    add_executable(write-architectures ${PROJECT_BINARY_DIR}/write-architectures.cpp)
    target_include_directories(write-architectures PRIVATE ${PYMOE_LLAMA_DIR}/tests)
    target_compile_options(write-architectures PRIVATE -O1)
    target_link_libraries(write-architectures PRIVATE llama-common)
    install(PROGRAMS $<TARGET_FILE:write-architectures> DESTINATION ${native})

    add_executable(stream-without-llama ${PROJECT_SOURCE_DIR}/tests/support/programs/stream_without_llama.cpp)
    target_compile_options(stream-without-llama PRIVATE ${MOE_WARNINGS})
    target_link_libraries(stream-without-llama PRIVATE moe-ggml)
    install(PROGRAMS $<TARGET_FILE:stream-without-llama> DESTINATION ${native})

    add_executable(dry-load ${PROJECT_SOURCE_DIR}/tests/support/programs/dry_load.cpp)
    bind(dry-load ${PYMOE_LLAMA_DIR}/src ${PYMOE_LLAMA_DIR}/ggml/src)
    target_compile_options(dry-load PRIVATE -O0)
    target_link_libraries(dry-load PRIVATE llama moe-ggml)
    install(PROGRAMS $<TARGET_FILE:dry-load> DESTINATION ${native})

    add_executable(twin ${PROJECT_SOURCE_DIR}/tests/support/programs/twin.cpp)
    target_compile_options(twin PRIVATE ${MOE_WARNINGS})
    target_link_libraries(twin PRIVATE moe-ggml cuda-twin ${CMAKE_DL_LIBS})
    install(PROGRAMS $<TARGET_FILE:twin> DESTINATION ${native})

    add_executable(fake-cuda ${PROJECT_SOURCE_DIR}/tests/support/programs/fake_cuda.cpp ${cuda_host})
    target_link_libraries(fake-cuda PRIVATE cuda-twin)
    add_executable(fake-copies ${PROJECT_SOURCE_DIR}/tests/support/programs/fake_copies.cpp)
    target_include_directories(fake-copies PRIVATE ${PROJECT_SOURCE_DIR}/tests/support/programs/fake_runtime)
    foreach(fake fake-cuda fake-copies)
        target_compile_options(${fake} PRIVATE ${MOE_WARNINGS} -Og -g1 -fsanitize=address -D_GLIBCXX_ASSERTIONS)
        target_include_directories(${fake} SYSTEM PRIVATE ${PYMOE_LLAMA_DIR}/ggml/src)
        target_link_options(${fake} PRIVATE -fsanitize=address)
        target_link_libraries(${fake} PRIVATE moe-ggml)
        install(PROGRAMS $<TARGET_FILE:${fake}> DESTINATION ${native})
    endforeach()
endif()
