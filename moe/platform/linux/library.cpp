#include <dlfcn.h>

#include "platform/library.h"

namespace moe {

std::filesystem::path library_folder() {
    Dl_info self = {};
    dladdr(reinterpret_cast<void*>(library_folder), &self);
    return std::filesystem::path(self.dli_fname ? self.dli_fname : "").parent_path();
}

}  // namespace moe
