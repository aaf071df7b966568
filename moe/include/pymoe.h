// What pymoe adds to libllama's C API. Upstream's own ABI is unchanged.
//
// A function that returns text returns memory that is good until the thread's next such call, or NULL
// on failure, when pymoe_error() has the cause. `variables` is a NULL-terminated list of
// "ONEBIT_MOE_NAME=value" strings.
#pragma once

#include "llama.h"

#define PYMOE_API LLAMA_API

#ifdef __cplusplus
extern "C" {
#endif

PYMOE_API const char* pymoe_error(void);

// Loading. These hold for the calling thread until they are called again.

// Loads take these instead of the environment. NULL goes back to the environment.
PYMOE_API void pymoe_use_variables(const char* const* variables);
// Tells SLOTS=auto that this context will need memory too. NULL assumes a usual one.
PYMOE_API void pymoe_expect(const struct llama_context_params* context);

// Running.

// JSON, or an empty string for a model that is not streamed.
PYMOE_API const char* pymoe_stats(const struct llama_model* model);
// While this is true, the context's batches count as decode whatever their length, as when they verify a draft.
PYMOE_API void pymoe_expect_decode(struct llama_context* context, bool decoding);
// Why the context's last batch failed, or an empty string.
PYMOE_API const char* pymoe_context_error(const struct llama_context* context);
// Why the model's ONEBIT_MOE_TRACE ends early, or an empty string.
PYMOE_API const char* pymoe_trace_error(const struct llama_model* model);
// The counters of the first streamed model in the process, in Prometheus' text format.
PYMOE_API const char* pymoe_metrics(void);
// Fails the model's running batch if it is, or gets, stuck on a read. The model may be NULL.
PYMOE_API void pymoe_interrupt_model(const struct llama_model* model);
// The same for every model. Safe in a signal handler, as is the next.
PYMOE_API void pymoe_interrupt(void);
// The process is ending: every streamed prompt batch from now on fails at its next layer.
PYMOE_API void pymoe_end(void);

// Tools.

// A shard's path, byte for byte, from that of any other.
PYMOE_API const char* pymoe_shard_path(const char* path, int32_t shard);

// Those that the process's affinity and CPU quota allow.
PYMOE_API int32_t pymoe_cores(void);

// The rest return a JSON object, in which bytes that are not UTF-8 have become U+FFFD.

PYMOE_API const char* pymoe_check_variables(const char* const* variables);
PYMOE_API const char* pymoe_parse_size(const char* text);
PYMOE_API const char* pymoe_host_memory(void);
// A built-in machine, one that a file describes, or with NULL this one.
PYMOE_API const char* pymoe_machine(const char* name);
// How many of the layers each of these machines would take, by its bytes for them and its drive.
PYMOE_API const char* pymoe_count_layers(int32_t machines, const double* bytes, const double* drive_rates,
                                         int32_t layers, double layer_bytes);
PYMOE_API const char* pymoe_inspect(const char* path);
// Of that one shard.
PYMOE_API const char* pymoe_tensor_names(const char* path);
// Fails as a load would, if the model's download is unfinished.
PYMOE_API const char* pymoe_check_finished(const char* path);
// The start and the end of each range that any file does not have on its drive.
PYMOE_API const char* pymoe_holes(const char* path);
// The slots and bytes that a count, a share or a size comes to in RAM.
PYMOE_API const char* pymoe_size_slots(const char* path, const char* slots);
PYMOE_API const char* pymoe_measure_drive(const char* path, const char* const* variables, double seconds);
// The CPU's kernels against that device's, for every type that has one.
PYMOE_API const char* pymoe_compare_twin(const char* device);

// Takes the bytes done and in all. False stops the work.
typedef bool (*pymoe_progress)(uint64_t done, uint64_t total, void* data);
// Writes a mirror of at most `size` bytes, or with 0 of all the experts, into a folder that exists.
PYMOE_API const char* pymoe_mirror(const char* path, const char* folder, uint64_t size, pymoe_progress progress,
                                   void* data);

struct pymoe_trace;
PYMOE_API struct pymoe_trace* pymoe_trace_open(const char* path);
PYMOE_API void pymoe_trace_close(struct pymoe_trace* trace);
PYMOE_API const char* pymoe_trace_summary(const struct pymoe_trace* trace);
PYMOE_API const char* pymoe_trace_routes(const struct pymoe_trace* trace);

struct pymoe_simulation {
    const char* policy;
    const char* slots;
    int32_t warm_tokens;
    int32_t window;
    double accepted;
    double cpu_share;
};
PYMOE_API const char* pymoe_simulate(const struct pymoe_trace* trace, const struct pymoe_simulation* simulation);
// The speeds of a plan's `demand` on a drive of so many bytes a second, as `slow`, `usual` and `fast`, with the miss
// rates of its first part. With a trace the three are alike.
PYMOE_API const char* pymoe_estimate(const char* demand, double drive_rate, const struct pymoe_trace* trace);

struct pymoe_replay_options {
    int32_t prefetch;  // none, k, 2k, oracle
    int32_t lookahead;
    double compute_ms;
    double attention_share;
    int32_t warm_tokens;
    int32_t tokens;
    bool lock;
};
PYMOE_API const char* pymoe_replay(const char* path, const struct pymoe_trace* trace, const char* const* variables,
                                   const struct pymoe_replay_options* options);

#ifdef __cplusplus
}
#endif
