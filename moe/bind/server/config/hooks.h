// What upstream's arg.cpp and preset.cpp call, so that flags, presets and config.ini take pymoe's own settings.
// Each sets its ONEBIT_MOE_ variable, which is where every program looks.
#pragma once

#include <filesystem>

#include "bind/server/config/installed.h"
#include "preset.h"

namespace moe {

void add_options(common_params_context& parser);
// The value of one of those, such as "--moe-slots", or null.
const std::string* own_option(const common_preset& preset, std::string_view flag);

// Throws the cause, if it is one of those and takes no such value.
void check_entry(const common_arg& option, const std::string& value);

// In place of apply_to_params(), so that an error names its file and key, and so that options can be only read.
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
