// Prints a hash of a model's logits for each workload, through llama.h alone, so that it runs on any build of libllama:
//   print-logits BACKENDS DEVICE MODEL...
#include <algorithm>
#include <cmath>
#include <cstdio>
#include <stdexcept>
#include <string>
#include <string_view>

#include "llama-cpp.h"

namespace {

class Run {
public:
    Run(llama_model* model, llama_context_params params) : context_(llama_init_from_model(model, params)) {
        if (!context_) throw std::runtime_error("no context");
        vocabulary_ = llama_vocab_n_tokens(llama_model_get_vocab(model));
    }

    void decode(llama_seq_id sequence, int count) {
        llama_batch batch = llama_batch_init(count, 0, 1);
        const llama_pos first = llama_memory_seq_pos_max(memory(), sequence) + 1;
        for (int& i = batch.n_tokens; i < count; i++) {
            batch.token[i] = 3 + (++fed_ * 2654435761u >> 8) % 90;
            batch.pos[i] = first + i;
            batch.n_seq_id[i] = 1;
            batch.seq_id[i][0] = sequence;
            batch.logits[i] = true;
        }
        const int status = llama_decode(context_.get(), batch);
        llama_batch_free(batch);
        if (status) throw std::runtime_error("a batch failed");
        const float* logits = llama_get_logits(context_.get());
        const float* end = logits + size_t(count) * vocabulary_;
        if (!std::all_of(logits, end, [](float each) { return std::isfinite(each); }) || logits[0] == logits[1])
            throw std::runtime_error("the logits say nothing");
        bytes_.append(reinterpret_cast<const char*>(logits), reinterpret_cast<const char*>(end));
    }

    llama_memory_t memory() const { return llama_get_memory(context_.get()); }
    size_t hash() const { return std::hash<std::string>()(bytes_); }

private:
    llama_context_ptr context_;
    int vocabulary_ = 0;
    unsigned fed_ = 0;
    std::string bytes_;
};

llama_context_params sized(int context, int batch, int micro_batch) {
    llama_context_params params = llama_context_default_params();
    params.n_ctx = context;
    params.n_batch = batch;
    params.n_ubatch = micro_batch;
    params.n_threads = params.n_threads_batch = 2;
    return params;
}

size_t prompt_then_tokens(llama_model* model) {
    const bool whole = !Run(model, sized(256, 32, 32)).memory();  // an encoder takes a batch at once
    Run run(model, sized(256, 32, whole ? 32 : 9));
    for (const int count : {19, 1, 1, 4}) run.decode(0, count);
    return run.hash();
}

// The ring of a sliding window wraps in mid-batch.
size_t shared_context(llama_model* model) {
    llama_context_params params = sized(1536, 330, 33);
    params.n_seq_max = 3;
    params.kv_unified = true;
    params.swa_full = false;
    Run run(model, params);
    for (int turn = 0; turn < 24; turn++) {
        const llama_seq_id sequence = turn / 2 % 3;
        const int count = 40 + turn * 97 % 290;
        if (llama_memory_seq_pos_max(run.memory(), sequence) + count >= 512)
            llama_memory_seq_rm(run.memory(), sequence, -1, -1);
        run.decode(sequence, count);
    }
    return run.hash();
}

}  // namespace

int main(int count, char** words) {
    llama_log_set(
        [](ggml_log_level level, const char* text, void*) { level == GGML_LOG_LEVEL_ERROR&& fputs(text, stderr); },
        nullptr);
    ggml_backend_load_all_from_path(words[1]);
    ggml_backend_dev_t devices[] = {ggml_backend_dev_by_name(words[2]), nullptr};
    if (!devices[0]) throw std::runtime_error("no such device");
    llama_model_params params = llama_model_default_params();
    params.devices = devices + (std::string_view(words[2]) == "CPU");
    for (int i = 3; i < count; i++) {
        const llama_model_ptr model(llama_model_load_from_file(words[i], params));
        if (!model) return 1;
        printf("%s\tone sequence\t%zx\n", words[i], prompt_then_tokens(model.get()));
        if (std::string_view(words[i]).find("/synthetic-") != std::string_view::npos)
            printf("%s\tshared context\t%zx\n", words[i], shared_context(model.get()));
    }
}
