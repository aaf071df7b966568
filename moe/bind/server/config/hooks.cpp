#include "bind/server/config/hooks.h"

#include "bind/server/lifecycle/intent.h"
#include "engine/base/conventions.h"
#include "engine/base/paths.h"
#include "engine/base/settings.h"

namespace moe {
namespace {

struct Option {
    const char *flag, *hint, *variable, *help;
};

constexpr Option kOptions[] = {
    {"--moe-slots", "AMOUNT", "ONEBIT_MOE_SLOTS", "stream the experts through slots: a count, a share, a size or auto"},
    {"--moe-ram", "SIZE", "ONEBIT_MOE_RAM", "a RAM tier under a discrete GPU's slots"},
    {"--moe-subst", "R", "ONEBIT_MOE_SUBST", "substitute missing experts; not exact"},
    {"--moe-prefetch", "LAYERS", "ONEBIT_MOE_PREFETCH", "layers to predict ahead, or auto"},
    {"--moe-mirror", "PATHS", "ONEBIT_MOE_MIRRORS", "copies of the model on other drives, separated as in PATH"},
    {"--prompt-store", "SIZE", "ONEBIT_MOE_PROMPT_STORE", "the most to keep of conversations on the drive, or 0"},
};
enum Number { kSlots, kRam, kSubst, kPrefetch, kMirror, kPromptStore };

void check(const Option& option, const std::string& value) try {
    parse_settings([&](const std::string& name) {
        return name == option.variable ? value.c_str() : name == kOptions[kSlots].variable ? "auto" : nullptr;
    });
} catch (const Error& error) {
    const std::string_view said = error.what();  // which begins with the variable, of which this user knows nothing
    const size_t start = std::string_view(option.variable).size() + 1;
    throw std::invalid_argument((said[start - 1] == '=' ? "" : "it ") + std::string(said.substr(start)));
}

// No shell has seen a path in a file.
std::string with_home(const std::string& paths) {
    std::vector<std::string> each = string_split<std::string>(paths, kConventions.between_paths);
    for (std::string& path : each) {
        path = string_strip(path);
        if (string_starts_with(with_forward_slashes(path), "~/"))
            path.replace(0, 1, common_get_env(kConventions.home_variable));
    }
    return string_join(each, {kConventions.between_paths});
}

template <Number number>
void set(common_params&, const std::string& value) {
    check(kOptions[number], value);
    common_set_env(kOptions[number].variable, number == kMirror ? with_home(value) : value);
}

template <Number number>
common_arg option() {
    const Option& own = kOptions[number];
    return {{own.flag}, own.hint, string_format("%s\n(sets %s)", own.help, own.variable), set<number>};
}

const Option* own(const common_arg& option) {
    for (const Option& each : kOptions) {
        if (std::string_view(each.flag) == option.args[0]) return &each;
    }
    return nullptr;
}

std::runtime_error bad_entry(const std::filesystem::path& file, const std::string& section, const std::string& key,
                             const std::string& cause) {
    const std::string place = section == COMMON_PRESET_DEFAULT_NAME ? "" : " in [" + section + "]";
    return std::runtime_error(file.string() + ": " + key + place + ": " + cause);
}

}  // namespace

void add_options(common_params_context& parser) {
    for (const common_arg& each :
         {option<kSlots>(), option<kRam>(), option<kSubst>(), option<kPrefetch>(), option<kMirror>()})
        parser.options.push_back(each);
    if (parser.ex == LLAMA_EXAMPLE_SERVER) parser.options.push_back(option<kPromptStore>().set_examples({parser.ex}));
}

const std::string* own_option(const common_preset& preset, std::string_view flag) {
    for (const auto& [option, value] : preset.options) {
        if (flag == option.args[0]) return &value;
    }
    return nullptr;
}

void check_entry(const common_arg& option, const std::string& value) {
    if (own(option)) check(*own(option), value);
}

void apply_config(const std::filesystem::path& file, const common_preset& section, common_params& params) {
    for (const auto& [option, value] : section.options) {
        try {
            if (params.moe && params.moe->take_configured) {
                params.moe->take_configured(option, own(option) == &kOptions[kMirror] ? with_home(value) : value);
            } else {
                common_preset{section.name, {{option, value}}}.apply_to_params(params);
            }
        } catch (const std::exception& error) {
            const std::string flag = option.args.back();
            throw bad_entry(file, section.name, flag.substr(flag.find_first_not_of('-')), error.what());
        }
    }
}

KeptVariables::KeptVariables() {
    for (const Option& option : kOptions) {
        if (const std::string value = common_get_env(option.variable); !value.empty()) values_[option.variable] = value;
    }
}

KeptVariables::~KeptVariables() {
    for (const auto& [name, value] : values_) common_set_env(name, value);
}

}  // namespace moe
