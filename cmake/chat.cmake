# Model.chat's entry points. They go into the server's library, whose code for a request they call.
file(GLOB for_chat CONFIGURE_DEPENDS ${moe}/bind/chat/*.cpp)
add_inside(llama-server-impl ${for_chat} SYSTEM ${server_headers} ${upstream}/ggml/include)
