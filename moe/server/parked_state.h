// A slot's state in a file without a name, for as long as its request waits for room in the context.
#pragma once

#include <map>
#include <vector>

#include "llama.h"

namespace moe {

class ParkedState {
public:
    // Null contexts are skipped. Both throw an Error.
    ParkedState(const std::vector<llama_context*>& contexts, llama_seq_id sequence);
    void restore() const;

private:
    struct File {
        File();
        ~File();
        File(const File&) = delete;

        int descriptor;
    };

    const llama_seq_id sequence_;
    std::map<llama_context*, File> files_;
};

}  // namespace moe
