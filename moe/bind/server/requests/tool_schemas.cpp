#include "../src/llama-grammar.h"
#include "bind/server/memo.h"
#include "bind/server/request_hooks.h"
#include "bind/server/requests/loose_schema.h"
#include "bind/server/requests/template_trial.h"

namespace moe {
namespace {

void compile(const std::string& grammar, const llama_vocab* vocabulary) {
    if (grammar.empty()) return;
    // Rule by rule, because upstream's own loop prints the whole grammar and keeps the cause to itself.
    llama_grammar_parser parser(vocabulary);
    for (const char* rest = grammar.c_str(); *rest;) rest = parser.parse_rule(rest);
    llama_sampler* sampler = llama_sampler_init_grammar(vocabulary, grammar.c_str(), "root");
    if (!sampler) throw std::runtime_error("its grammar is refused");
    llama_sampler_free(sampler);
}

// Tries tools as a request would use them, but in a conversation that cannot be at fault.
class ToolTrial {
public:
    ToolTrial(const common_chat_templates_inputs& request, const common_chat_templates* templates,
              const llama_vocab* vocabulary)
        : templates_(templates), vocabulary_(vocabulary) {
        inputs_.messages = {message_of("user", "probe")};
        inputs_.force_pure_content = request.force_pure_content;
        if (request.tool_choice == COMMON_CHAT_TOOL_CHOICE_NONE) inputs_.tool_choice = request.tool_choice;
        setting_ = key_of(templates) + char('0' + inputs_.tool_choice);
    }

    // All that the outcome depends on.
    std::string key(const common_chat_tool& tool) const { return setting_ + tool.name + '\n' + tool.parameters; }

    // Empty if there is none.
    std::string fault(std::vector<common_chat_tool> tools) try {
        inputs_.tools = std::move(tools);
        for (common_chat_tool& tool : inputs_.tools) tool.defer_loading = false;
        compile(common_chat_templates_apply(templates_, inputs_).grammar, vocabulary_);
        return "";
    } catch (const std::exception& error) {
        // A template's error quotes its source first.
        const std::string message = string_strip(error.what());
        return message.substr(message.rfind('\n') + 1);
    }

private:
    const common_chat_templates* const templates_;
    const llama_vocab* const vocabulary_;
    common_chat_templates_inputs inputs_;
    std::string setting_;
};

// Empty if no schema would help.
std::string loosened(common_chat_tool tool, const std::string& fault, ToolTrial& trial) {
    const std::string given = tool.parameters;
    const auto compiles = [&](const Json& schema) {
        tool.parameters = schema.dump_safe();
        return trial.fault({tool}).empty();
    };
    const LooseSchema loose = loosen(Json::parse(given), compiles);
    if (!compiles(loose.schema)) return "";
    warn_once("the schema of the tool " + excerpt(tool.name) + " does not compile (" + excerpt(fault) +
                  "), so it is loosened" +
                  (loose.losses.empty() ? "" : " at " + excerpt(string_join(loose.losses, ", "))),
              given);
    return tool.parameters;
}

}  // namespace

void fit_tool_schemas(common_chat_templates_inputs& inputs, const common_chat_templates* templates,
                      const llama_vocab* vocabulary) {
    static Memo<std::string> replacements;  // empty for a schema that stays
    if (inputs.tools.empty()) return;
    ToolTrial trial(inputs, templates, vocabulary);
    const auto replace = [](common_chat_tool& tool, const std::string& schema) {
        if (!schema.empty()) tool.parameters = schema;
    };
    std::vector<common_chat_tool*> untried;
    for (common_chat_tool& tool : inputs.tools) {
        const std::optional<std::string> known = replacements.find(trial.key(tool));
        known ? replace(tool, *known) : untried.push_back(&tool);
    }
    take_by_halves(0, untried.size(), [&](size_t first, size_t last) {
        std::vector<common_chat_tool> some;
        for (size_t i = first; i < last; ++i) some.push_back(*untried[i]);
        const std::string fault = trial.fault(some);
        if (!fault.empty() && some.size() > 1) return false;
        const std::string schema = fault.empty() ? "" : loosened(some[0], fault, trial);
        for (const common_chat_tool& tool : some) replacements.add(trial.key(tool), schema);
        replace(*untried[first], schema);
        return true;
    });
}

}  // namespace moe
