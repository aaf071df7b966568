# Materialises the fork.
find_package(Python REQUIRED COMPONENTS Interpreter)
cmake_path(GET CMAKE_CURRENT_LIST_DIR PARENT_PATH checkout)
set(PYMOE_LLAMA_DIR ${checkout}/vendor/llama.cpp)
file(GLOB_RECURSE patches CONFIGURE_DEPENDS ${checkout}/patches/*.patch)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${patches} ${checkout}/vendor/pin.json)
# Through runpy, because a script's own folder would shadow the standard library.
execute_process(
    COMMAND ${Python_EXECUTABLE} -c "import runpy, sys; runpy.run_path(sys.argv[1], run_name='__main__')"
            ${checkout}/pymoe/native/fork.py
    COMMAND_ERROR_IS_FATAL ANY)
