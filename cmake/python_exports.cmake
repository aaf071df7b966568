# What Python calls of the server's own code. It goes into the server's library.
file(GLOB for_python CONFIGURE_DEPENDS ${moe}/bind/python/*.cpp)
add_inside(llama-server-impl ${for_python} SYSTEM ${server_headers} ${upstream}/ggml/include)
