// A back end that allocates while a graph runs can hold that memory from the start, so no other program takes it.
#pragma once

#include "ggml-backend.h"

// Holds up to so many bytes, until the back end needs them or is freed. Returns how many.
typedef size_t (*ggml_backend_hold_t)(ggml_backend_t, size_t bytes);
// The name under which a back end exports that function.
#define GGML_BACKEND_HOLD "ggml_backend_hold"
