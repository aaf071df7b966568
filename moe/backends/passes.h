#pragma once

#include <algorithm>

#include "include/expert_stream.h"

namespace moe {

// Of a MUL_MAT_ID on a GPU's slots: whether its route could name more experts than the bank holds.
inline bool may_need_passes(const ggml_tensor* node, const ggml_expert_stream* stream) {
    return std::min(node->src[0]->ne[2], ggml_nelements(node->src[2])) > stream->bank->slots;
}

}  // namespace moe
