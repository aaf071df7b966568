// Windows' own engines, files and figures. Wine answers a file's reads at once, so pipes stand in for a slow drive.
#include "platform/windows/system.h"
// After windows.h, which they need.
#include <winioctl.h>
#include <ws2tcpip.h>

#include "engine/io/unfinished.h"
#include "platform/windows/hooks.h"
#include "tests/on_disk.h"

using namespace moe;
using namespace moe::test;

namespace {

// A real file whose overlapped reads come from a pipe, so that Windows itself holds them back or fails them.
class Piped final : public WindowsFile {
public:
    explicit Piped(SharedFile real) : real_(std::move(real)) { facts_ = real_->facts(); }

    bool unchanged() const override { return true; }
    bool direct(uint64_t, uint64_t) const override { return true; }
    void give_up_direct() const override {}
    void drop_from_page_cache(uint64_t, uint64_t) const override {}
    std::string read(uint64_t offset, uint64_t bytes) const override { return real_->read(offset, bytes); }
    std::string lasting_name() const override { return real_->lasting_name(); }
    std::vector<Hole> holes() const override { return {}; }
    int64_t read_now(const Request&) const override { return -ENOSYS; }
    Handle open_overlapped() const override {
        return own(CreateFileW(name_.c_str(), GENERIC_READ, 0, nullptr, OPEN_EXISTING, FILE_FLAG_OVERLAPPED, nullptr));
    }

    void answer(const std::string& bytes) {
        DWORD written;
        CHECK(WriteFile(far_end_.get(), bytes.data(), DWORD(bytes.size()), &written, nullptr));
    }
    void hang_up() { far_end_.reset(); }

private:
    const SharedFile real_;
    const std::wstring name_ = LR"(\\.\pipe\moe-test-)" + std::to_wstring(system_environment().random_seed());
    Handle far_end_ = own(CreateNamedPipeW(name_.c_str(), PIPE_ACCESS_OUTBOUND, 0, 1, MiB, MiB, 0, nullptr));
};

// A queue, and what it has answered, in that order.
class Answers {
public:
    using Answer = std::pair<const Request*, int64_t>;

    explicit Answers(Engine engine, int depth = 16)
        : queue_(
              system_environment().open_queue({engine, depth, 2, [](const std::string&) {}},
                                              [this](Request& request, int64_t result) { add({&request, result}); })) {}

    void submit(Request& request) {
        Request* const one = &request;
        queue_->submit(&one, 1);
    }
    Answer next() {
        std::unique_lock lock(mutex_);
        REQUIRE(came_.wait_for(lock, std::chrono::seconds(30), [&] { return taken_ < answers_.size(); }));
        return answers_[taken_++];
    }
    int64_t read(Request request) { return submit(request), next().second; }

private:
    void add(Answer answer) {
        const std::lock_guard lock(mutex_);
        answers_.push_back(answer);
        came_.notify_all();
    }

    std::mutex mutex_;
    std::condition_variable came_;
    std::vector<Answer> answers_;
    size_t taken_ = 0;
    const std::unique_ptr<ReadQueue> queue_;
};

Handle open_to(const std::string& path, DWORD access) {
    return own(CreateFileW(unlimited_path(path).c_str(), access, kShareAll, nullptr, OPEN_ALWAYS, 0, nullptr));
}

}  // namespace

std::pair<std::unique_ptr<Connection>, std::unique_ptr<Connection>> test::connected_pair() {
    listen_on("127.0.0.1", 0);  // starts Winsock
    sockaddr_in address = {AF_INET, 0, {}, {}};
    address.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
    auto* const place = reinterpret_cast<sockaddr*>(&address);
    int size = sizeof address;
    const SOCKET door = socket(AF_INET, SOCK_STREAM, 0), caller = socket(AF_INET, SOCK_STREAM, 0);
    REQUIRE(!(bind(door, place, size) || listen(door, 1) || getsockname(door, place, &size) ||
              connect(caller, place, size)));
    const SOCKET called = accept(door, nullptr, nullptr);
    std::pair shared(share_socket(caller), share_socket(called));
    for (const SOCKET each : {door, caller, called}) closesocket(each);
    return shared;
}

TEST_CASE_FIXTURE(OnDisk, "both engines read unaligned experts to the end of the file, unbuffered") {
    for (const auto& [asked, engine] :
         std::map<std::string, std::string>{{"auto", "overlapped"}, {"uring", "overlapped"}, {"threads", "threads"}}) {
        for (const Slots slots : {Slots::Host, Slots::Gpu}) {
            Rig rig = start({"SLOTS=8", "ENGINE=" + asked}, slots);
            for (int expert = 0; expert < 8; expert += 2) CHECK(rig.run({expert, expert + 1}) == "");
            CHECK((rig.stats().misses == 32 && rig.stats().evictions == 24 && rig.stats().read_errors == 0));
            CHECK((rig.streamer->report().engine == engine && rig.streamer->report().direct_io));
            CHECK(rig.count_lines("") == (asked == "uring"));
        }
    }
}

TEST_CASE_FIXTURE(OnDisk, "a file that refuses unbuffered reads is read through the cache, with one line") {
    index.shards[0]->give_up_direct();
    Rig rig = start({"SLOTS=8"});
    for (int expert = 0; expert < 8; expert += 2) CHECK(rig.run({expert, expert + 1}) == "");
    CHECK(rig.count_lines("refuses unbuffered reads") == 1);
}

TEST_CASE("both engines read past 4 GiB, end at the file's end, and refuse what is not aligned") {
    const Folder folder;
    const std::string path = folder.path() + "/sparse";
    constexpr uint64_t kFar = 4 * GiB + 8 * KiB;
    {
        const Handle file = open_to(path, GENERIC_WRITE);
        OVERLAPPED place = at_offset(kFar);
        DWORD done;
        DeviceIoControl(file.get(), FSCTL_SET_SPARSE, nullptr, 0, nullptr, 0, &done, nullptr);
        REQUIRE(WriteFile(file.get(), "far", 3, &done, &place));
    }
    const SharedFile file = system_environment().open(path);
    for (const Engine engine : {Engine::Auto, Engine::Threads}) {
        const Pages memory(16 * KiB);
        Answers queue(engine);
        CHECK(queue.read({file.get(), true, kFar - 4096, 8192, memory.data()}) == 4099);
        CHECK(memcmp(memory.data() + 4095, "\0far", 4) == 0);
        CHECK(queue.read({file.get(), true, kFar + 4096, 4096, memory.data()}) == 0);
        CHECK(queue.read({file.get(), false, kFar + 1, 9, memory.data() + 1}) == 2);
        CHECK(queue.read({file.get(), true, 1, 4096, memory.data()}) == -EINVAL);
        CHECK(queue.read({file.get(), true, 0, 4095, memory.data()}) == -EINVAL);
        CHECK(queue.read({file.get(), true, 0, 4096, memory.data() + 1}) == -EINVAL);
    }
}

TEST_CASE_FIXTURE(OnDisk, "a whole queue of reads is under way at once, and each is answered whenever it ends") {
    constexpr int kDepth = 64;
    const Pages memory(kDepth * 4096);
    std::deque<Piped> files;
    std::vector<Request> requests;
    for (int i = 0; i < kDepth; ++i)
        requests.push_back({&files.emplace_back(index.shards[0]), true, 0, 4096, memory.data() + i * 4096});
    Answers queue(Engine::Auto, kDepth);
    for (Request& request : requests) queue.submit(request);

    for (int step = 0; step < kDepth; ++step) {
        const int i = (step * 37 + 50) % kDepth;
        const bool fails = i % 5 == 0;
        fails ? files[i].hang_up() : files[i].answer(std::string(100 + i, char(i)));
        CHECK(queue.next() == Answers::Answer(&requests[i], fails ? -EIO : 100 + i));
        CHECK(requests[i].into[99] == (fails ? 0 : i));
    }
    CHECK(queue.read(requests[0]) == -EIO);  // refused at once, this time
}

TEST_CASE_FIXTURE(OnDisk, "a read that Windows fails ends its batch, and names the file") {
    const auto piped = std::make_shared<Piped>(index.shards[0]);
    index.shards[0] = piped;
    Rig rig = start({"SLOTS=8", "CHUNK_KB=0"});
    CHECK(contains(rig.run({0, 1}, {0, nullptr, false, false, [&](uint64_t) { return piped->hang_up(), false; }}),
                   ("cannot read " + piped->path()).c_str()));
    CHECK(rig.stats().read_errors > 0);
}

TEST_CASE_FIXTURE(OnDisk, "a read that Windows holds is given up, and harms nothing after closing") {
    const auto piped = std::make_shared<Piped>(index.shards[0]);
    index.shards[0] = piped;
    Rig rig = start({"SLOTS=8", "CHUNK_KB=0"});
    CHECK(contains(rig.run({0, 1}, {0, nullptr, false, false, [](uint64_t) { return true; }}), "stalled"));
    rig.streamer.reset();
    CHECK(rig.count_lines("has not answered") == 1);
    piped->answer(std::string(60000, 'x'));
    piped->hang_up();
    Sleep(100);
    CHECK(rig.rewrites == 0);
}

TEST_CASE("an open file can be neither written nor replaced, and one that was already being written is watched") {
    Environment& system = system_environment();
    const Folder folder;
    const std::string path = folder.path() + "/file";
    system.replace(path, "old");
    SharedFile file = system.open(path);
    CHECK((!open_to(path, GENERIC_WRITE) && !open_to(path, DELETE)));
    CHECK(contains(error_of([&] { system.replace(path, "new"); }), "a program has it open"));
    CHECK((system.list(folder.path()).size() == 1 && file->read(0, 9) == "old"));

    std::thread closing([&] { Sleep(200), file.reset(); });
    CHECK(error_of([&] { system.replace(path, "new"); }) == "");
    closing.join();

    const std::unique_ptr<Output> writer = system.create(path, 3);
    file = system.open(path);
    CHECK(file->unchanged());
    writer->append("er");
    CHECK(!file->unchanged());
    CHECK(contains(error_of([&] { require_finished(system, {file}, {}); }), "is open for writing in another program"));
}

TEST_CASE("a read that finds Windows short of memory pauses before it is tried again") {
    const uint64_t start = system_environment().now_ns();
    CHECK(result_of_read(ERROR_WORKING_SET_QUOTA, 0) == -EAGAIN);
    CHECK(system_environment().now_ns() - start >= 5 * kMillisecond);
}

TEST_CASE("upstream can write and read a scratch file, which goes with its owner") {
    const Folder folder;
    std::unique_ptr<Scratch> scratch = create_scratch(folder.path() + "/" + std::string(250, 'a') + "/parked");
    const std::string name = scratch->name();
    FILE* stream = moe_open_stream(name.c_str(), "wb");
    REQUIRE(stream);
    fputs("a\nb", stream);
    fclose(stream);
    char text[9] = {};
    REQUIRE((stream = moe_open_stream(name.c_str(), "rb")));
    CHECK((fread(text, 1, 8, stream) == 3 && share_file(fileno(stream), name)->read(1, 8) == "\nb"));
    fclose(stream);
    scratch.reset();
    CHECK((!moe_open_stream(name.c_str(), "rb") && errno == ENOENT));
}

TEST_CASE("paths take the form that has no limit, and come back as people write them") {
    for (const auto& [given, unlimited, plain] : std::vector<std::tuple<std::string, std::string, std::string>>{
             {R"(D:/a b/./c\..\d.gguf)", R"(\\?\D:\a b\d.gguf)", R"(D:\a b\d.gguf)"},
             {R"(\\?\D:\a/b)", R"(\\?\D:\a\b)", R"(D:\a\b)"},
             {R"(\\nas\models/a)", R"(\\?\UNC\nas\models\a)", R"(\\nas\models\a)"},
             {R"(\\?\UNC\nas\models\a)", R"(\\?\UNC\nas\models\a)", R"(\\nas\models\a)"},
             {R"(\\?\GLOBALROOT\Device\Ram\a)", R"(\\?\GLOBALROOT\Device\Ram\a)", R"(\\?\GLOBALROOT\Device\Ram\a)"},
             {"NUL", R"(\\.\NUL)", R"(\\.\NUL)"}}) {
        CHECK(to_utf8(unlimited_path(given)) == unlimited);
        CHECK(system_environment().absolute(given) == plain);
    }
    CHECK(settings_of({"SLOTS=8", R"(MIRRORS=D:\a;E:\b c)"}).mirrors ==
          std::vector<std::string>{R"(D:\a)", R"(E:\b c)"});
}

TEST_CASE("released memory is no longer committed") {
    const Pages pages(MiB);
    const auto state = [&] {
        MEMORY_BASIC_INFORMATION region;
        VirtualQuery(pages.data() + 64 * KiB, &region, sizeof region);
        return region.State;
    };
    pages.release(64 * KiB, 64 * KiB);
    CHECK(state() == MEM_RESERVE);
    pages.restore(64 * KiB, 64 * KiB);
    CHECK(state() == MEM_COMMIT);
}

TEST_CASE("the commit limit counts what the page files may still grow by") {
    const auto growth_gib = [](std::vector<std::string> lines, uint64_t total_gib, uint64_t free_gib) {
        const auto space = [&](char) { return DriveSpace{total_gib * GiB, free_gib * GiB}; };
        return page_file_growth(lines, 32 * GiB, 2 * GiB, space) / GiB;
    };
    CHECK(growth_gib({}, 2000, 500) == 0);
    CHECK(growth_gib({R"(?:\pagefile.sys)"}, 2000, 500) == 94);
    CHECK(growth_gib({R"(C:\pagefile.sys 0 0)"}, 400, 300) == 48);
    CHECK(growth_gib({R"(C:\pagefile.sys 0 0)"}, 2000, 10) == 10);
    CHECK(growth_gib({R"(C:\pagefile.sys 2048 2048)"}, 2000, 500) == 0);
    CHECK(growth_gib({R"(C:\pagefile.sys 1024 4096)", R"(D:\pagefile.sys 1024 8192)"}, 2000, 500) == 10);
    const HostMemory memory = system_environment().memory();
    CHECK((memory.available > 0 && memory.available <= memory.total && memory.commit < UINT64_MAX));
}
