#include "bind/server/state/parked_slot.h"

namespace moe {
namespace {

class ParkedSlot final : public Parked {
public:
    ParkedSlot(Environment& environment, const Contexts& contexts, int slot, server_prompt& prompt)
        : slot_(slot), prompt_(prompt), kept_(prompt.clone()) {
        for (llama_context* context : {contexts.target, contexts.draft}) {
            if (!context) continue;
            const llama_token none = 0;
            const std::string name = files_.emplace_back(context, environment.make_scratch()).second->name();
            if (!llama_state_seq_save_file(context, name.c_str(), slot, &none, 1))
                throw Error("cannot write to " + environment.cache_folder() + ": is the disk full?");
        }
    }

    void restore() override {
        for (const auto& [context, file] : files_) {
            llama_token none;
            size_t count;
            require(llama_state_seq_load_file(context, file->name().c_str(), slot_, &none, 1, &count),
                    "cannot read it back");
        }
        prompt_ = std::move(kept_);
    }

private:
    const int slot_;
    server_prompt& prompt_;
    server_prompt kept_;
    std::vector<std::pair<llama_context*, std::unique_ptr<Scratch>>> files_;
};

}  // namespace

std::unique_ptr<Parked> park_slot(Environment& environment, const Contexts& contexts, int slot, server_prompt& prompt) {
    return std::make_unique<ParkedSlot>(environment, contexts, slot, prompt);
}

}  // namespace moe
