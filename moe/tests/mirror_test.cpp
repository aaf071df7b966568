#include "engine/base/conventions.h"
#include "engine/io/mirror_file.h"
#include "engine/io/mirror_writer.h"
#include "tests/simulated.h"

using namespace moe;
using namespace moe::test;

namespace {

struct Mirrored : Simulated {
    Mirrored() : Simulated(ToyModel(4, 8, 2, 100'000)) {}

    WrittenMirror write(uint64_t most = UINT64_MAX, const MirrorProgress& progress = [](uint64_t, uint64_t) {}) {
        return write_mirror(machine, index, "/second", most, progress);
    }

    double speed_up() {
        Rig alone = start({"SLOTS=4"}), mirrored = start({"SLOTS=4", "MIRRORS=/second"});
        const auto time = [&](Rig& rig) {
            rig.run({0, 1});
            const uint64_t before = machine.now_ns();
            for (int expert = 2; expert < 8; expert += 2) rig.run({expert, expert + 1});
            return double(machine.now_ns() - before);
        };
        return time(alone) / time(mirrored);
    }

    const std::string first = "/second" + ToyModel::name(0) + ".mirror";
};

}  // namespace

TEST_CASE_FIXTURE(Mirrored, "each read goes where it will finish first") {
    model.install(machine, "/second");
    CHECK(speed_up() > 1.9);
    machine.faults("/second").gb_per_s /= 10;
    CHECK(speed_up() > 1);
}

TEST_CASE_FIXTURE(Mirrored, "a mirror of half the size shares every miss") {
    const WrittenMirror written = write(index.total_bytes() / 2);
    CHECK(written.bytes <= index.total_bytes() / 2);
    CHECK(written.share > 0.4);
    CHECK(speed_up() > 1.6);
    CHECK(contains(error_of([&] { write(1000); }), "needs at least"));
}

TEST_CASE_FIXTURE(Mirrored, "shards on two drives have a queue each") {
    const Index split({index.shards[0], model.install(machine, "/second").shards[1]}, model.tensors, 2);
    Stats stats;
    const Pages memory(2 * 4096);
    Read reads[2];
    const Reader::Owner reader =
        Reader::open(machine, split.shards, {settings_of({"SLOTS=1", "IO=1"}), 4096, 4096}, stats, {});
    machine.faults().stall = true;
    for (int shard = 0; shard < 2; ++shard) {
        reads[shard].aim(split.shards, shard, 0, 4096);
        reads[shard].blocks = memory.data() + shard * 4096;
        reader->want(reads[shard], {});
    }
    reader->kick();
    machine.pass(kSecond);
    CHECK((reads[0].state == Read::State::Busy && reads[1].state == Read::State::Ready));
    machine.faults().stall = false;
}

TEST_CASE_FIXTURE(Mirrored, "writing resumes, and starts again if what it left is damaged") {
    for (const bool damaged : {false, true}) {
        machine.replace(first, "");
        CHECK_THROWS(write(UINT64_MAX, [](uint64_t, uint64_t) { throw std::runtime_error("stopped"); }));
        std::string& draft = machine.inode(first + ".part").content;
        draft.resize(12345);
        draft.back() ^= damaged;
        const uint64_t second = damaged ? machine.inode("/second" + ToyModel::name(1) + ".mirror").content.size() : 0;
        CHECK(write().resumed_bytes == (damaged ? second : 12345));
        CHECK(start({"SLOTS=4", "MIRRORS=/second"}).count_lines("dropping") == 0);
    }
}

TEST_CASE_FIXTURE(Mirrored, "an old mirror and a new one never take room together") {
    write();
    write(index.total_bytes() / 2,
          [&](uint64_t, uint64_t) { CHECK(machine.exists(first) != machine.exists(first + ".part")); });
    machine.replace(first + ".part", "stale");
    write(index.total_bytes() / 2);
    CHECK(!machine.exists(first + ".part"));
}

TEST_CASE_FIXTURE(Mirrored, "a mirror is compared once, and again when it has changed") {
    write();
    CHECK(start({"SLOTS=4", "MIRRORS=/second"}).count_lines("comparing") == 1);
    CHECK(start({"SLOTS=4", "MIRRORS=/second"}).count_lines("") == 0);
    machine.inode(first).content.back() ^= 1;
    ++machine.inode(first).modified_ns;
    const char between = kConventions.between_paths;
    Rig rig = start({"SLOTS=4", format("MIRRORS=/second%c/nowhere%c/model", between, between)});
    CHECK(rig.count_lines("other bytes") + rig.count_lines("no such file") + rig.count_lines("the model itself") == 3);
    CHECK(rig.run({6, 7}) == "");
    CHECK(rig.stats().mirror_bytes == 0);
}

TEST_CASE_FIXTURE(Simulated, "fuzz: a mirror's header is refused, or stays inside both files") {
    write_mirror(machine, index, "/second", index.total_bytes() * 9 / 10, [](uint64_t, uint64_t) {});
    const std::string path = "/second" + ToyModel::name(0) + ".mirror", whole = machine.inode(path).content;
    CHECK(whole.rfind("pymoe-mirror 1\nshard ", 0) == 0);
    int refused = 0;
    for (int round = 0; round < rounds(60); ++round) {
        machine.replace(path, std::string(whole).replace(machine.draw(whole.find('\0')), machine.draw(2), 1,
                                                         "0179 \n-"[machine.draw(7)]));
        const SharedFile file = machine.open(path);
        refused += !error_of([&] {
                        for (const Extent& e :
                             read_mirror_header(machine, file, *index.shards[0]).value_or(std::vector<Extent>()))
                            REQUIRE((e.end <= index.shards[0]->size() && e.at + e.end - e.start <= file->size()));
                    }).empty();
    }
    CHECK(refused > 0);
}
