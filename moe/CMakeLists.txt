# The streamer's core. By itself this folder builds only the core's tests, in seconds:
#   cmake -S moe -B build/moe -G Ninja [-DMOE_SANITIZE=thread|address] && cmake --build build/moe && build/moe/moe-tests
cmake_minimum_required(VERSION 3.24)
project(moe CXX)

find_package(Threads REQUIRED)
find_library(URING_LIBRARY NAMES liburing.a uring)
if(NOT URING_LIBRARY)
    message(FATAL_ERROR "pymoe needs liburing. On Debian or Ubuntu: sudo apt-get install liburing-dev")
endif()

set(MOE_WARNINGS -Wall -Wextra -Werror CACHE STRING "Warnings for pymoe's own C++")
set(MOE_SANITIZE "" CACHE STRING "thread or address")
if(MOE_SANITIZE)
    add_compile_options(-O1 -g -fsanitize=${MOE_SANITIZE})
    add_link_options(-fsanitize=${MOE_SANITIZE})
    if(MOE_SANITIZE STREQUAL address)
        add_compile_options(-fsanitize=undefined,float-cast-overflow -fno-sanitize-recover=all -D_GLIBCXX_ASSERTIONS)
        add_link_options(-fsanitize=undefined)
    endif()
endif()

file(GLOB sources CONFIGURE_DEPENDS core/*.cpp policy/*.cpp)
list(FILTER sources EXCLUDE REGEX "/header\\.cpp$")  # the one file that needs ggml
add_library(moe-core STATIC ${sources})
set_target_properties(moe-core PROPERTIES POSITION_INDEPENDENT_CODE ON CXX_VISIBILITY_PRESET hidden)
target_compile_features(moe-core PUBLIC cxx_std_17)
target_compile_options(moe-core PRIVATE ${MOE_WARNINGS})
target_include_directories(moe-core PUBLIC .)
target_link_libraries(moe-core PUBLIC Threads::Threads ${URING_LIBRARY})

if(PROJECT_IS_TOP_LEVEL)
    find_package(doctest REQUIRED)
    file(GLOB tests CONFIGURE_DEPENDS tests/*.cpp)
    add_executable(moe-tests ${tests})
    target_compile_options(moe-tests PRIVATE ${MOE_WARNINGS})
    target_link_libraries(moe-tests PRIVATE moe-core doctest::doctest)
endif()
