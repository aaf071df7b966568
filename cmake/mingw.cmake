# The toolchain file that builds for Windows on Linux. Debian's MinGW will not do, because it links the old msvcrt.
include(${CMAKE_CURRENT_LIST_DIR}/fetch_tools.cmake)
set(PYMOE_MINGW ${PYMOE_CACHE}/windows/compiler)
require_tools(${PYMOE_MINGW} gxx_win-64=15)

set(CMAKE_SYSTEM_NAME Windows)
set(CMAKE_SYSTEM_PROCESSOR x86_64)
set(CMAKE_C_COMPILER ${PYMOE_MINGW}/bin/x86_64-w64-mingw32-gcc)
set(CMAKE_CXX_COMPILER ${PYMOE_MINGW}/bin/x86_64-w64-mingw32-g++)
set(CMAKE_RC_COMPILER ${PYMOE_MINGW}/bin/x86_64-w64-mingw32-windres)
set(PYMOE_MINGW_RUNTIME libstdc++-6.dll libgcc_s_seh-1.dll)
list(TRANSFORM PYMOE_MINGW_RUNTIME PREPEND ${PYMOE_MINGW}/x86_64-w64-mingw32/lib/)

# GCC cannot align Windows' stack for AVX, yet spills vectors to it with aligned moves (its bug 54412).
set(CMAKE_C_FLAGS_INIT "-D_WIN32_WINNT=0x0A00 -Wa,-muse-unaligned-vector-move")
set(CMAKE_CXX_FLAGS_INIT "${CMAKE_C_FLAGS_INIT} -Wa,-mbig-obj")
# As deep as Linux's, which the limits on grammars and schemas assume. Threads inherit it.
set(CMAKE_EXE_LINKER_FLAGS_INIT -Wl,--stack,8388608)
