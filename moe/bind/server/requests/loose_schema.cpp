#include "bind/server/requests/loose_schema.h"

#include <algorithm>

#include "common.h"

namespace moe {
namespace {

constexpr int kMostTrials = 200;  // then whatever is still in doubt stays out

const std::set<std::string> kTypes = {"object", "array", "string", "integer", "number", "boolean", "null"};
const std::set<std::string> kHoldNamed = {"properties", "$defs", "definitions"};
const std::set<std::string> kHoldOne = {"items", "additionalProperties"};
const std::set<std::string> kHoldList = {"items", "prefixItems", "anyOf", "oneOf", "allOf"};

// A schema's outline is its nesting, its plain types and its descriptions. Every other keyword is a constraint.
class Outline {
public:
    // With `explicit_types`, every node gets the type and the description that some templates take for granted.
    Outline(const Json& schema, int depth, bool explicit_types)
        : schema_(schema), depth_(depth), explicit_types_(explicit_types) {}

    // With the constraints at these paths.
    LooseSchema with(const std::set<std::string>& kept) const {
        LooseSchema loose;
        loose.schema = rebuild(schema_.is_object() ? schema_ : Json::object(), "#", 0, kept, loose.losses);
        if (!loose.schema.contains("type")) loose.schema["type"] = "object";
        if (!loose.schema.contains("properties") && explicit_types_) loose.schema["properties"] = Json::object();
        return loose;
    }

private:
    Json rebuild(const Json& node, const std::string& path, int depth, const std::set<std::string>& kept,
                 std::vector<std::string>& losses) const {
        Json built = Json::object(), lost = Json::object();
        const auto child = [&](const Json& each, const std::string& at) {
            return rebuild(each.is_object() ? each : Json::object(), at, depth + 1, kept, losses);
        };
        for (const auto& [key, value] : node.items()) {
            const std::string at = path + "/" + key;
            const bool nests = depth < depth_;
            if (nests && value.is_object() && kHoldNamed.count(key)) {
                built[key] = Json::object();
                for (const auto& [name, each] : value.items()) built[key][name] = child(each, at + "/" + name);
            } else if (nests && value.is_object() && kHoldOne.count(key)) {
                built[key] = child(value, at);
            } else if (nests && value.is_array() && !value.empty() && kHoldList.count(key)) {
                built[key] = Json::array();
                for (const Json& each : value)
                    built[key].push_back(child(each, at + "/" + std::to_string(built[key].size())));
            } else if (kept.count(at) ||
                       (value.is_string() && (key == "description" || (key == "type" && kTypes.count(value))))) {
                built[key] = value;
            } else {
                lost[key] = value;
                losses.push_back(at);
            }
        }
        if (!lost.empty()) built["description"] = string_strip(text(built, "description") + " " + lost.dump_safe());
        if (explicit_types_ && depth > 0) make_explicit(built);
        return built;
    }

    static void make_explicit(Json& node) {
        if (!node.contains("description")) node["description"] = "";
        if (!node.contains("type"))
            node["type"] = node.contains("properties") ? "object" : node.contains("items") ? "array" : "string";
        if (node.at("type") == "array" && !node.contains("items")) node["items"] = Json::object();
    }

    const Json& schema_;
    const int depth_;
    const bool explicit_types_;
};

LooseSchema fill(const Outline& outline, const std::function<bool(const Json&)>& compiles) {
    std::vector<std::string> constraints = outline.with({}).losses;
    // References go first, so that a fault in their target costs only itself.
    std::stable_partition(constraints.begin(), constraints.end(),
                          [](const std::string& path) { return string_ends_with(path, "/$ref"); });
    std::set<std::string> kept;
    int trials = 0;
    take_by_halves(0, constraints.size(), [&](size_t first, size_t last) {
        if (++trials > kMostTrials) return true;
        std::set<std::string> more = kept;
        more.insert(constraints.begin() + first, constraints.begin() + last);
        if (!compiles(outline.with(more).schema)) return false;
        kept = std::move(more);
        return true;
    });
    return outline.with(kept);
}

}  // namespace

LooseSchema loosen(const Json& schema, const std::function<bool(const Json&)>& compiles) {
    for (const int depth : {32, 8, 4, 2, 1, 0}) {
        for (const bool explicit_types : {false, true}) {
            const Outline outline(schema, depth, explicit_types);
            if (compiles(outline.with({}).schema)) return fill(outline, compiles);
        }
    }
    return {{{"type", "object"}, {"properties", Json::object()}}, {"#"}};
}

}  // namespace moe
