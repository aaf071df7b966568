#include "bind/server/config/options.h"

#include "arg.h"
#include "base64.hpp"
#include "bind/server/lifecycle/intent.h"

namespace moe {
namespace {

std::vector<common_arg> server_options() {
    common_params unused;
    return common_params_parser_init(unused, LLAMA_EXAMPLE_SERVER).options;
}

common_json entry(const common_arg& option, const std::string& value, const char* source) {
    const std::string plain = option.value_hint ? value : common_arg_utils::is_falsey(value) ? "0" : "1";
    return {{"value", base64::encode(plain)}, {"source", source}};
}

}  // namespace

common_json describe_flags() {
    common_json flags = common_json::object();
    for (const common_arg& option : server_options()) {
        const int values = bool(option.value_hint) + bool(option.value_hint_2);
        for (const std::string& flag : option.get_args())
            flags[flag] = common_json{{"name", option.args.back()}, {"values", values}};
    }
    return flags;
}

common_json read_options(int argc, char** argv, common_params& params) {
    common_json read = common_json::object();
    for (const common_arg& option : server_options()) {
        if (std::string value; option.get_value_from_env(value))
            read[option.args.back()] = entry(option, value, "variable");
        for (const std::string& variable : option.get_env()) common_set_env(variable, "");
    }
    const common_json variables = read;
    params.moe->take_configured = [&](const common_arg& option, const std::string& value) {
        if (!variables.contains(option.args.back())) read[option.args.back()] = entry(option, value, "file");
    };
    if (!common_params_parse(1, argv, params, LLAMA_EXAMPLE_SERVER)) throw std::runtime_error("config.ini is refused");
    params.moe->take_configured = nullptr;

    std::map<common_arg, std::string> flags;
    common_params_to_map(argc, argv, LLAMA_EXAMPLE_SERVER, flags);
    for (const auto& [option, value] : flags) read[option.args.back()] = entry(option, value, "flag");
    return read;
}

}  // namespace moe
