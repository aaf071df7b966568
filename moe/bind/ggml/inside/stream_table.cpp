// The process's streams by handle. Compiled into ggml-base, which every backend links.
#include <atomic>
#include <mutex>

#include "include/expert_stream.h"

namespace {

// A handle's low bits are its place here. The rest tell it from earlier ones that had the place.
constexpr uint32_t kPlaces = 1 << 16;
std::atomic<ggml_expert_stream*> streams[kPlaces];
std::mutex mutex;
uint32_t last_handle = 0;

}  // namespace

bool ggml_expert_stream_register(ggml_expert_stream* stream) {
    const std::lock_guard lock(mutex);
    for (uint32_t tried = 0; tried < kPlaces; ++tried) {
        if (++last_handle == 0 || streams[last_handle % kPlaces]) continue;
        stream->handle = last_handle;
        streams[last_handle % kPlaces] = stream;
        return true;
    }
    return false;
}

void ggml_expert_stream_unregister(ggml_expert_stream* stream) {
    if (stream->handle) streams[stream->handle % kPlaces] = nullptr;
    stream->handle = 0;
}

ggml_expert_stream* ggml_expert_stream_find(uint32_t handle) {
    ggml_expert_stream* stream = streams[handle % kPlaces];
    return stream && stream->handle == handle ? stream : nullptr;
}

const char* ggml_expert_stream_contract(void) {
    return GGML_EXPERT_STREAM_CONTRACT;
}
