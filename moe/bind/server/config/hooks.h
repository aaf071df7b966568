// What upstream's arg.cpp and preset.cpp call, so that flags, presets and config.ini take pymoe's own settings.
// Each sets its ONEBIT_MOE_ variable, which is where every program looks.
#pragma once

#include <filesystem>

#include "bind/server/config/installed.h"
#include "engine/base/conventions.h"
#include "preset.h"

namespace moe {

void add_options(common_params_context& parser);
// The value of one of those, such as "--moe-slots", or null.
const std::string* own_option(const common_preset& preset, std::string_view flag);

// Windows' editors begin a file with one.
void drop_byte_order_mark(std::string& text);
// Windows' separator would begin a comment. It does not where a full path follows at once.
template <class Grammar>
auto before_next_path(Grammar& p) {
    return p.literal({kConventions.between_paths}) +
           ((p.chars("[a-zA-Z]", 1, 1) + ":") | p.literal("\\\\") | p.literal("~"));
}
// Throws an error that names the file, the section and the key.
void check_entry(const std::filesystem::path& file, const std::string& section, const std::string& key,
                 const common_arg& option, const std::string& value);

// In place of apply_to_params(). With PYMOE_PLAN=config it prints each option instead, as a line of JSON.
void apply_config(const std::filesystem::path& file, const common_preset& section, common_params& params);

// The variables that the user has set come before config.ini, so this puts them back when it ends.
class KeptVariables {
public:
    KeptVariables();
    ~KeptVariables();

private:
    std::map<std::string, std::string> values_;
};

}  // namespace moe
