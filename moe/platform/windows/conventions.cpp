#include "engine/base/conventions.h"

namespace moe {

const Conventions kConventions = {
    ';',
    "USERPROFILE",
    "unbuffered reads",
    "Windows will not lock the slots, so they could be paged out; close other programs, or lower ONEBIT_MOE_SLOTS",
};

}  // namespace moe
