// include/sparse_memory.h for RAM, whose pages the system moves by itself.
#include "backends/cpu/sparse_memory.h"

#include "backends/or_nothing.h"
#include "engine/os/pages.h"

namespace moe {
namespace {

constexpr size_t kHugePage = 2 * MiB;

Pages* pages_of(ggml_sparse_range* range) {
    return reinterpret_cast<Pages*>(range);
}

}  // namespace

const ggml_sparse_calls kCpuSparseCalls = {
    [](ggml_backend_dev_t) { return kHugePage; },
    [](ggml_backend_dev_t, size_t, uint64_t* piece) { return *piece = 0, true; },
    [](uint64_t) {},
    [](ggml_backend_dev_t, size_t bytes, void** base) {
        return or_nothing([&] {
            auto* const pages = new Pages(bytes);
            pages->release(0, bytes);
            *base = pages->data();
            return reinterpret_cast<ggml_sparse_range*>(pages);
        });
    },
    [](ggml_sparse_range* range) { delete pages_of(range); },
    [](ggml_sparse_range* range, size_t offset, const uint64_t*, size_t count, size_t each) {
        return or_nothing([&] { return pages_of(range)->restore(offset, count * each), true; });
    },
    [](ggml_sparse_range* range, size_t offset, size_t bytes) { pages_of(range)->release(offset, bytes); },
};

}  // namespace moe
