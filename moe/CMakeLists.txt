# The core: all that needs no llama.cpp. By itself this folder builds only the core's tests:
#   cmake -S moe -B build/moe -G Ninja [-DMOE_SANITIZE=thread|address|none] && cmake --build build/moe && build/moe/moe-tests
cmake_minimum_required(VERSION 3.24)
project(moe CXX)

find_package(Threads REQUIRED)
string(TOLOWER ${CMAKE_SYSTEM_NAME} system)
if(WIN32)
    set(system_libraries ws2_32 dxgi)
else()
    find_library(URING_LIBRARY NAMES liburing.a uring)
    if(NOT URING_LIBRARY)
        message(FATAL_ERROR "pymoe needs liburing. On Debian or Ubuntu: sudo apt-get install liburing-dev")
    endif()
    set(system_libraries ${URING_LIBRARY})
endif()

set(MOE_WARNINGS -Wall -Wextra CACHE STRING "Warnings for pymoe's own C++")
if(PROJECT_IS_TOP_LEVEL OR PYMOE_TEST_TOOLS)  # a newer compiler's warnings must not stop a user's build
    list(APPEND MOE_WARNINGS -Werror)
    list(REMOVE_DUPLICATES MOE_WARNINGS)
endif()
if(NOT PROJECT_IS_TOP_LEVEL)
    set(MOE_WARNINGS ${MOE_WARNINGS} PARENT_SCOPE)
endif()
set(MOE_SANITIZE "" CACHE STRING "thread, address or none")
if(MOE_SANITIZE STREQUAL none)
    add_compile_options(-O2 -g)
elseif(MOE_SANITIZE)
    add_compile_options(-Og -g1 -fsanitize=${MOE_SANITIZE})  # compiles in half the time of -O1 -g
    add_link_options(-fsanitize=${MOE_SANITIZE})
    if(MOE_SANITIZE STREQUAL address)
        add_compile_options(-fsanitize=undefined,float-cast-overflow -fno-sanitize-recover=all -D_GLIBCXX_ASSERTIONS)
        add_link_options(-fsanitize=undefined)
    endif()
endif()

file(GLOB_RECURSE sources CONFIGURE_DEPENDS engine/*.cpp conversations/*.cpp cluster/*.cpp lab/*.cpp)
file(GLOB platform CONFIGURE_DEPENDS platform/*.cpp platform/${system}/*.cpp)
add_library(moe-core STATIC ${sources} ${platform})
set_target_properties(moe-core PROPERTIES POSITION_INDEPENDENT_CODE ON CXX_VISIBILITY_PRESET hidden)
target_compile_features(moe-core PUBLIC cxx_std_17)
target_compile_options(moe-core PRIVATE ${MOE_WARNINGS})
target_include_directories(moe-core PUBLIC .)
target_link_libraries(moe-core PUBLIC Threads::Threads ${system_libraries})
set(usual_headers <algorithm> <atomic> <condition_variable> <deque> <functional> <list> <map> <memory> <mutex> <optional>
    <random> <set> <string> <thread> <vector>)
target_precompile_headers(moe-core PRIVATE ${usual_headers})

if(WIN32)  # GCC exports all that a library holds, where on Linux the core is hidden
    target_link_options(moe-core INTERFACE LINKER:--exclude-libs,libmoe-core.a)
endif()

# Of upstream's tree it sees only two libraries that are carried there, for JSON and for hashes.
if(PROJECT_IS_TOP_LEVEL)
    include(../cmake/fork.cmake)
endif()
target_include_directories(moe-core SYSTEM PUBLIC ${PYMOE_LLAMA_DIR}/vendor PRIVATE ${PYMOE_LLAMA_DIR}/vendor/hash/xxhash)

if(PROJECT_IS_TOP_LEVEL)
    # Copied, because it lies among Linux's headers.
    find_file(DOCTEST_HEADER doctest/doctest.h PATHS /usr/include REQUIRED)
    file(COPY ${DOCTEST_HEADER} DESTINATION include/doctest)
    file(GLOB tests CONFIGURE_DEPENDS tests/*.cpp tests/${system}/*.cpp)
    add_executable(moe-tests ${tests})
    target_compile_options(moe-tests PRIVATE ${MOE_WARNINGS})
    target_precompile_headers(moe-tests PRIVATE ${usual_headers} <filesystem> <fstream>)
    target_include_directories(moe-tests SYSTEM PRIVATE ${PROJECT_BINARY_DIR}/include)
    target_link_libraries(moe-tests PRIVATE moe-core)
    file(COPY ${PYMOE_MINGW_RUNTIME} DESTINATION .)
endif()
