// What the patched server.cpp calls.
#pragma once

#include "bind/server/lifecycle/planning.h"
#include "bind/server/replies/early_reply.h"
#include "bind/server/requests/limits.h"
#include "bind/server/router/hooks.h"
