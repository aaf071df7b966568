// Everything that we parse or size: variables, layouts, traces and hot sets.
#include "lab/simulate.h"
#include "tests/simulated.h"

using namespace moe;
using namespace moe::test;

namespace {

const std::string kTrace =
    "# pymoe-trace version=1 layers=2 experts=8 top_k=2 "
    "expert_bytes=100\n0\t1\tP\t0,1\n0\t3\tP\t2,3\n1\t1\tD\t0,4\t-\t-\n1\t3\tD\t2,7\t2,3,7,1\t-\t0.5,0.4\n";

std::string upstream_trace() {
    const std::vector<uint32_t> words = {4, 2, 1, 0, 8, 2,   1, 3, 0, 0, 0, 0, 0, 0,
                                         0, 0, 0, 0, 1, 100, 0,                        // the header, with one group
                                         1, 2, 4, 0, 1, 0,   4, 3, 2, 4, 2, 3, 2, 7};  // two layers of two tokens
    return "MCT1" + std::string(reinterpret_cast<const char*>(words.data()), 4 * words.size());
}

std::string routes_of(const Trace& trace) {
    std::string text;
    for (const Trace::Line& line : trace.lines) {
        text += format("%d%c%d%d ", trace.blocks[line.layer], line.prompt ? 'P' : 'D', trace.ids[line.route.first],
                       trace.ids[line.route.first + 1]);
    }
    return text;
}

std::string mutate(std::string text, std::mt19937& random) {
    const std::vector<std::string> pieces = {
        "\t",  ",", "\n", "-", ".", "%", "e9", "nan", "G", "99999999999999999999", "4095", "65535", "\xff\xff\xff\x7f",
        {'\0'}};
    for (int edits = 1 + random() % 3; edits > 0; --edits) {
        const size_t at = random() % (text.size() + 1);
        text.replace(at, random() % 8 ? random() % 3 : text.size(),
                     random() % 2 ? pieces[random() % pieces.size()] : std::string(1, char(random())));
    }
    return text;
}

}  // namespace

TEST_CASE("budgets and sizes") {
    CHECK(parse_budget(" 25 % ")->amount == 0.25);
    CHECK(parse_budget("1536")->unit == Budget::Unit::Count);
    CHECK(parse_budget("AUTO")->unit == Budget::Unit::Auto);
    for (const char* size : {"24G", "24g", "24GiB", "24 GB", "24576M"}) CHECK(parse_budget(size)->amount == 24 * GiB);
    CHECK(parse_size("1.5k") == 1536);
    for (const char* bad :
         {"", "-1", "1.5", "1e3", "nan", "inf%", "25%%", "G", "4X", "0x10", "1,5G", "99999999999999999T"})
        CHECK(!parse_budget(bad));
}

TEST_CASE("a bad variable is named, and none matters without SLOTS") {
    for (const std::string bad :
         {"SLOTS=lots", "RAM=16", "IO=0", "IO=1.5", "CHUNK_KB=-1", "SUBST=2", "SUBST_RULE=x", "POLICY=opt",
          "PREFETCH=99", "WARM=2", "STAGING=x", "MAX_BATCH=x", "PER_LAYER=x", "REPACK=x", "PACE=0", "PACE=1,,2"}) {
        CHECK(contains(error_of([&] { settings_of({"SLOTS=1", bad}); }),
                       ("ONEBIT_MOE_" + bad.substr(0, bad.find('=') + 1)).c_str()));
    }
    CHECK(!settings_of({"IO=x"}).slots);
    const Settings settings = settings_of({"SLOTS=1", "POLICY= LRU ", "STATS=/Tmp/A b", "DEVICE=Vulkan0"});
    CHECK(settings.per_layer);
    CHECK(settings.stats_file == "/Tmp/A b");
}

TEST_CASE("a layout stays inside its budget and its bindings") {
    const Simulated model(ToyModel(8, 16, 2));
    const auto lay = [&](const char* budget, Placement placement = {}) {
        return lay_out(model.index, std::vector(8, placement), *parse_budget(budget), false);
    };
    CHECK(lay("25%").slots() == 32);
    CHECK(lay("25%").banks.size() == 2);
    CHECK(lay("9999").slots() == 128);
    CHECK(lay("1M").bytes() <= MiB);
    CHECK(lay("1M").bytes() > MiB - 40960);
    CHECK(contains(error_of([&] { lay("0"); }), "the smallest value that works is 2"));
    const Layout split = lay("100%", {0, false, 0, 9120 * 32});
    CHECK(split.slots() == 128);
    CHECK(split.banks.size() == 2);
    for (const Bank& bank : split.banks) CHECK(bank.binding_slots == (bank.layers[0] ? 32 : 48));  // whole layers
    CHECK(lay("50%", {0, false, 0, 9120 * 5}).bank(1).binding_slots == 5);
    CHECK(contains(error_of([&] { require_room(split, 100, 50, "RAM"); }), "at most 57"));
}

TEST_CASE("an index refuses tensors that overrun their file or disagree") {
    const Simulated model;
    std::vector<TensorEntry> tensors = model.model.tensors;
    CHECK(model.index.layer_of_block(1) == 0);
    CHECK(model.index.layer_of_block(0) == -1);
    CHECK(contains(model.index.layers[0].parts.back().tensor.name, "down"));
    tensors.back().offset += 1;
    CHECK(contains(error_of([&] { Index(model.index.shards, tensors, 2); }), "00002.gguf is truncated"));
    tensors[0].shape[2] = 1 << 30;
    CHECK(contains(error_of([&] { Index(model.index.shards, tensors, 2); }), "limit of 65536"));
}

TEST_CASE("every form of trace gives the same routes") {
    const std::string routes = "1P01 3P23 1D04 3D27 ";
    std::string windows = "\xEF\xBB\xBF";
    for (char c : kTrace) windows += c == '\n' ? "\r\n\r\n" : std::string(1, c);
    CHECK(routes_of(parse_trace(kTrace)) == routes);
    CHECK(routes_of(parse_trace(windows)) == routes);
    CHECK(routes_of(parse_trace("0\t1\t0,1\n0\t3\t2,3\n1\t1\t0,4\n1\t3\t2,7")) == routes);
    CHECK(routes_of(parse_trace(upstream_trace())) == "1D01 3D23 1D04 3D27 ");
    const PredictorScore score = score_predictors(parse_trace(kTrace))[2];
    CHECK((score.name == std::string("one ahead, 2k") && score.recall == 1 && score.waste == 0.5));
}

TEST_CASE("a sorted trace gives the same routes, or is refused") {
    const std::string a = "0\t1\tP\t0,1\n", b = "0\t3\tP\t2,3\n", c = "1\t1\tD\t0,4\n", d = "1\t3\tD\t2,7\n";
    const std::string routes = routes_of(parse_trace(a + b + c + d));
    CHECK(routes_of(parse_trace(a + c + b + d)) == routes);
    CHECK(routes_of(parse_trace(d + c + b + a)) == routes);
    CHECK(routes_of(parse_trace(a + b + c + d + a + b + c + d)) == routes + routes);
    CHECK(contains(error_of([&] { parse_trace(a + c + a + c + b + d + b + d); }), "sorted by layer"));
}

TEST_CASE("a broken trace is refused with its line") {
    for (const char* line : {"1\t1\tX\t0,1", "1\t1\tD\t0,,1", "1\t1\tD\t-1", "1\t1\tD\t8", "1\t99999999999\tD\t1",
                             "1 1 D 0,1", "1\t1\tD"}) {
        CHECK(contains(error_of([&] { parse_trace(kTrace + line); }), "line 6"));
    }
    CHECK(contains(error_of([] { parse_trace("0\t0\tD\t2000000000"); }), "limit of 65535"));
    CHECK(contains(error_of([] { parse_trace("# pymoe-trace version=2\n"); }), "later pymoe"));
}

TEST_CASE("a hot set opens only whole, and only for its model") {
    const Simulated model, other(ToyModel(2));
    const std::string text = encode_hot_set(model.index, {{3, 7, 0.5f}, {0, 1, 0.25f}});
    const HotSet experts = decode_hot_set(model.index, text);
    REQUIRE(experts.size() == 2);
    CHECK((experts[0].layer == 3 && experts[0].expert == 7 && experts[0].heat == 0.5f));
    CHECK(contains(error_of([&] { decode_hot_set(other.index, text); }), "another model"));
    for (size_t length = 0; length < text.size(); ++length)
        CHECK(error_of([&] { decode_hot_set(model.index, text.substr(0, length)); }) != "");
}

TEST_CASE("fuzz: a parser refuses with an Error, or gives something that can be used") {
    const Simulated model;
    const std::string hot = encode_hot_set(model.index, {{3, 7, 0.5f}, {0, 1, 0.25f}});
    const std::vector<std::string> variables = {"SLOTS=12.5%", "SLOTS=1.5GiB", "SLOTS=20",     "RAM=4G",
                                                "IO=16",       "SUBST=0.5",    "CHUNK_KB=256", "PREFETCH=2"};
    std::mt19937 random(1);
    int accepted = 0;
    for (int round = 0; round < rounds(3000); ++round) {
        accepted += error_of([&] {
                        const Settings settings =
                            settings_of({"SLOTS=8", mutate(variables[round % variables.size()], random)});
                        if (!settings.slots) return;
                        const Layout layout = lay_out(model.index, std::vector<Placement>(4), *settings.slots, false);
                        REQUIRE(layout.slots() <= 32);
                    }).empty();
        accepted += error_of([&] {
                        const Trace trace = parse_trace(mutate(round % 2 ? kTrace : upstream_trace(), random));
                        const Outcome outcome = simulate(trace, kPolicyKinds[round % std::size(kPolicyKinds)],
                                                         {1 + round % 5, 0, 1 + round % 3, 1.5});
                        REQUIRE(outcome.misses <= outcome.used);
                        score_predictors(trace);
                    }).empty();
        accepted += error_of([&] {
                        const std::string body =
                            mutate(hot.substr(0, hot.rfind("check")), random);  // with a good hash, to get past it
                        for (const HotExpert& each :
                             decode_hot_set(model.index, body + format("check %016" PRIx64 "\n", hash(body))))
                            REQUIRE((each.layer < 4 && each.expert < 8));
                    }).empty();
    }
    CHECK(accepted > 100);
}
