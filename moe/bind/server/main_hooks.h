// What the patched server.cpp calls.
#pragma once

#include "bind/server/early_reply.h"
#include "bind/server/limits.h"
#include "bind/server/planning.h"
#include "bind/server/router/hooks.h"
