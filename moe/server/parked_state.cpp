#include "server/parked_state.h"

#include <fcntl.h>
#include <unistd.h>

#include <filesystem>

#include "os/system.h"

namespace moe {

// In the cache folder, because /tmp is often RAM.
ParkedState::File::File() {
    const std::string folder = system_environment().cache_folder();
    std::error_code ignored;
    std::filesystem::create_directories(folder, ignored);
    std::string name = (folder.empty() ? "/var/tmp" : folder) + "/parked-XXXXXX";
    descriptor = mkostemp(name.data(), O_CLOEXEC);
    if (descriptor < 0) throw Error("cannot write to " + folder + ": " + describe_errno(errno));
    unlink(name.c_str());
}

ParkedState::File::~File() {
    close(descriptor);
}

ParkedState::ParkedState(const std::vector<llama_context*>& contexts, llama_seq_id sequence) : sequence_(sequence) {
    for (llama_context* context : contexts) {
        const llama_token none = 0;
        if (context && !llama_state_seq_save_file(context, descriptor_path(files_[context].descriptor).c_str(),
                                                  sequence, &none, 1))
            throw Error("cannot write to " + system_environment().cache_folder() + ": is the disk full?");
    }
}

void ParkedState::restore() const {
    for (const auto& [context, file] : files_) {
        llama_token none;
        size_t count;
        if (!llama_state_seq_load_file(context, descriptor_path(file.descriptor).c_str(), sequence_, &none, 1, &count))
            throw Error("cannot read it back");
    }
}

}  // namespace moe
