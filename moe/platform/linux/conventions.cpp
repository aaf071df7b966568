#include "engine/base/conventions.h"

namespace moe {

const Conventions kConventions = {
    ':',
    "HOME",
    "O_DIRECT",
    "the memlock limit is too low to lock the slots, so they could be swapped out; raise ulimit -l",
};

}  // namespace moe
