#include "bind/server/replies/text_completion.h"

#include "bind/server/json_fields.h"
#include "bind/server/request_hooks.h"
#include "bind/server/requests/quoter.h"
#include "bind/server/requests/request_fields.h"

namespace moe {
namespace {

size_t characters_in(const std::string& words) {
    return std::count_if(words.begin(), words.end(), [](char byte) { return (byte & 0xC0) != 0x80; });
}

// Empty if any is given as tokens.
std::vector<std::string> prompts_of(const Json& request) {
    std::vector<std::string> prompts;
    const Json& given = field(request, "prompt");
    for (const Json& each : given.is_array() ? given : Json::array({given})) {
        if (!each.is_string()) return {};
        prompts.push_back(each);
    }
    return prompts;
}

std::string fill_in_prompt(const Json& request, const llama_vocab* vocabulary, bool suffix_first) {
    const auto marker = [&](llama_token token) -> std::string {
        if (token != LLAMA_TOKEN_NULL) return llama_vocab_get_text(vocabulary, token);
        throw std::invalid_argument("'suffix' is not supported: this model has no tokens to fill in the middle with");
    };
    if (!field(request, "prompt").is_string() || request.value("echo", false))
        throw std::invalid_argument("'suffix' needs a 'prompt' that is one string, and no 'echo'");
    const Quoter quoter(vocabulary, "");
    const std::string before = marker(llama_vocab_fim_pre(vocabulary)) + quoter.quoted(text(request, "prompt")),
                      after = marker(llama_vocab_fim_suf(vocabulary)) + quoter.quoted(text(request, "suffix"));
    return (suffix_first ? after + before : before + after) + marker(llama_vocab_fim_mid(vocabulary));
}

}  // namespace

Json plain_completion_request(Json request, const llama_vocab* vocabulary, bool suffix_first) {
    settle_completion_fields(request);
    if (!text(request, "suffix").empty()) request["prompt"] = fill_in_prompt(request, vocabulary, suffix_first);
    if (request.value("echo", false) && prompts_of(request).empty())
        throw std::invalid_argument("'echo' needs a 'prompt' that is text");
    // 0 asks for those of the tokens alone, which upstream gives only beside the likeliest one.
    if (field(request, "logprobs") == 0) request["logprobs"] = 1;
    return plain_raw_request(std::move(request));
}

TextCompletion::TextCompletion(const Json& request) {
    if (field(request, "echo") != Json(true)) return;
    echoes_ = prompts_of(request);
    const Json& choices = field(request, request.contains("n_cmpl") ? "n_cmpl" : "n");
    if (choices.is_number()) choices_ = std::max(1, choices.get<int>());
}

void TextCompletion::translate(Json& result) {
    for (Json* choice : members(result, "choices")) {
        const size_t index = choice->value("index", 0);
        const bool is_first = offsets_.emplace(index, 0).second;
        if (is_first && index / choices_ < echoes_.size())
            (*choice)["text"] = echoes_[index / choices_] + text(*choice, "text");
        const Json steps = list(field(*choice, "logprobs"), "content");
        for (const Json& step : steps) {
            Json& lists = choice->at("logprobs");
            Json likeliest = Json::object();
            for (const Json& each : list(step, "top_logprobs")) {
                if (!likeliest.contains(text(each, "token"))) likeliest[text(each, "token")] = each.at("logprob");
            }
            lists["tokens"].push_back(step.at("token"));
            lists["token_logprobs"].push_back(field(step, "logprob"));
            lists["top_logprobs"].push_back(std::move(likeliest));
            lists["text_offset"].push_back(offsets_[index]);
            offsets_[index] += characters_in(text(step, "token"));
        }
    }
}

}  // namespace moe
