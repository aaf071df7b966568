// Writes a schedule down, and follows one that was. The format, version 2, is text with one event to a line:
//
//   pymoe schedule 2
//   comes SEAT HASH                 a request is given the seat. The hash is of its prompt
//   leaves SEAT                     it has ended, or its client has hung up
//   batch FLAGS [SEAT:TOKENS]...    a step's seats, with the tokens that each held before it. The flags are `d`, `j`
//                                   and `h` for a Step's drafts, joins and hosts, or `-` in the place of each
//   aside, back                     the events between them took place in the middle of the batch before
//
// Version 1 is the same, from a server that took no checkpoint where prompts part.
#include <algorithm>
#include <deque>
#include <set>
#include <sstream>

#include "conversations/schedule/schedule.h"
#include "engine/io/reader.h"
#include "engine/stream/trace_writer.h"

namespace moe {
namespace {

constexpr std::string_view kHeader = "pymoe schedule 2", kFirstHeader = "pymoe schedule 1";
constexpr uint64_t kLargestRecording = 256 * MiB;

std::string digest_of(const Schedule::Prompt& prompt) {
    const Marks marks = prompt();
    const uint64_t digest = hash({reinterpret_cast<const char*>(marks.data()), marks.size() * sizeof(marks[0])});
    return format("%016llx", static_cast<unsigned long long>(digest));
}

std::string arrival_line(const Seat& seat, const Schedule::Prompt& prompt) {
    return format("comes %d ", seat.number()) + digest_of(prompt);
}

std::string leave_line(const Seat& seat) {
    return format("leaves %d", seat.number());
}

std::string step_line(const Step& step) {
    std::string line = format("batch %c%c%c", step.drafts ? 'd' : '-', step.joins ? 'j' : '-', step.hosts ? 'h' : '-');
    for (const Seat* seat : step.seats) line += format(" %d:%d", seat->number(), seat->tokens());
    return line;
}

bool is_idle(const Seats& seats) {
    return std::none_of(seats.all().begin(), seats.all().end(), [](Seat* seat) { return bool(seat->request()); });
}

class Recorder final : public Schedule {
public:
    Recorder(std::unique_ptr<Schedule> schedule, const Seats& seats, std::unique_ptr<Output> output, Log log)
        : schedule_(std::move(schedule)), seats_(seats), output_(std::move(output)), log_(std::move(log)) {
        write(std::string(schedule_->marks_partings() ? kHeader : kFirstHeader));
    }

    bool is_due(const Prompt& prompt) override { return schedule_->is_due(prompt); }
    bool marks_partings() const override { return schedule_->marks_partings(); }
    void seated(const Seat& seat, const Prompt& prompt) override {
        schedule_->seated(seat, prompt);
        note_leaving();
        write(arrival_line(seat, prompt));
    }
    bool begin_round() override { return schedule_->begin_round(); }
    // A step without a seat counts too, since its round may have moved state.
    Step next(const std::vector<Seat*>& ready, bool more_soon) override {
        const Step step = schedule_->next(ready, more_soon);
        note_leaving();
        if (!is_idle(seats_)) write(step_line(step));
        return step;
    }
    bool wants_aside(double share, bool news) override { return schedule_->wants_aside(share, news); }
    void begin_aside() override { schedule_->begin_aside(), write("aside"); }
    bool stays_aside() override { return schedule_->stays_aside(); }
    void end_aside() override { schedule_->end_aside(), write("back"); }

private:
    void note_leaving() {
        for (const Seat* seat : seats_.all()) {
            if (seat->request()) {
                busy_.insert(seat);
            } else if (busy_.erase(seat)) {
                write(leave_line(*seat));
            }
        }
    }

    void write(const std::string& line) try {
        if (output_) output_->append(line + "\n");
    } catch (const Error& error) {
        output_.reset();
        log_(std::string("the schedule is no longer recorded: ") + error.what());
    }

    const std::unique_ptr<Schedule> schedule_;
    const Seats& seats_;
    std::unique_ptr<Output> output_;
    const Log log_;
    std::set<const Seat*> busy_;
};

// It steps aside only at the end of a host's batch, which is upstream's own order of computing.
class Replayer final : public Schedule {
public:
    Replayer(Environment& environment, Seats& seats, std::deque<std::string> lines, Log log)
        : environment_(environment), seats_(seats), lines_(std::move(lines)), log_(std::move(log)) {
        is_first_version_ = lines_[0] == kFirstHeader;
        lines_.pop_front();
    }

    bool is_due(const Prompt& prompt) override {
        return lines_.empty() || (is_next("comes ") && lines_[0].substr(lines_[0].rfind(' ') + 1) == digest_of(prompt));
    }
    void seated(const Seat& seat, const Prompt& prompt) override {
        const bool follows = lines_.empty() || arrival_line(seat, prompt) == lines_[0];
        follows ? advance() : give_up("its request is given another seat");
    }
    bool marks_partings() const override { return !is_first_version_ || lines_.empty(); }

    bool begin_round() override {
        for (; is_next("leaves "); advance()) {
            for (Seat* seat : seats_.all()) {
                if (lines_[0] == leave_line(*seat) && seat->request())
                    seat->fail("In the schedule that is being replayed, this request ended here.");
            }
        }
        if (!is_next("comes ")) return true;
        environment_.sleep_until(environment_.now_ns() + kMillisecond);
        seats_.offer_all_again();
        seats_.wake();
        return false;
    }

    Step next(const std::vector<Seat*>& ready, bool) override {
        if (lines_.empty()) return {is_aside_ ? std::vector<Seat*>() : ready};
        std::istringstream words(lines_[0]);
        std::string word, flags;
        words >> word >> flags;
        const auto has = [&](char flag) { return flags.find(flag) != flags.npos; };
        Step step{{}, has('d'), has('j'), has('h') && !is_aside_ && seats_.can_step_aside()};
        while (words >> word) {
            const auto is_named = [&](const Seat* seat) { return word.rfind(format("%d:", seat->number()), 0) == 0; };
            std::copy_if(ready.begin(), ready.end(), std::back_inserter(step.seats), is_named);
        }
        if (step_line(step) != lines_[0]) return give_up("here it would be '" + step_line(step) + "'"), Step();
        advance();
        return step;
    }

    bool wants_aside(double share, bool) override { return share >= 1 && is_next("aside"); }
    void begin_aside() override { advance(), is_aside_ = true; }
    bool stays_aside() override { return !lines_.empty() && !is_next("back"); }
    void end_aside() override {
        is_aside_ = false;
        is_next("back") ? advance() : give_up("the batch that had stepped aside has ended");
    }

private:
    bool is_next(const char* event) const { return !lines_.empty() && lines_[0].rfind(event, 0) == 0; }

    void advance() {
        if (lines_.empty()) return;
        lines_.pop_front();
        ++line_number_;
        if (lines_.empty()) finish("the schedule has been replayed to its end");
    }

    void give_up(const std::string& reason) {
        if (lines_.empty()) return;
        finish(format("the schedule cannot be replayed past its line %d, '%.80s': ", line_number_, lines_[0].c_str()) +
               reason);
    }

    void finish(const std::string& line) {
        log_(line + ". From now on all requests share each batch");
        lines_.clear();
        seats_.offer_all_again();
        seats_.wake();
    }

    Environment& environment_;
    Seats& seats_;
    std::deque<std::string> lines_;
    const Log log_;
    int line_number_ = 2;
    bool is_aside_ = false, is_first_version_;
};

std::deque<std::string> read_recording(Environment& environment, const std::string& path) try {
    const SharedFile file = environment.open(path);
    if (file->size() > kLargestRecording) throw Error(path + " is over the limit of " + format_size(kLargestRecording));
    const std::string text = read_bytes(environment, file, 0, file->size());
    std::deque<std::string> lines;
    for (const std::string_view line : split(text, '\n')) {
        if (!trim(line).empty()) lines.emplace_back(trim(line));
    }
    if (lines.empty() || (lines[0] != kHeader && lines[0] != kFirstHeader))
        throw Error(path + " does not begin with '" + std::string(kHeader) + "'");
    return lines;
} catch (const Error& error) {
    throw Error(std::string("ONEBIT_MOE_SCHEDULE_REPLAY: ") + error.what());
}

}  // namespace

std::unique_ptr<Schedule> make_schedule(Environment& environment, Seats& seats, const Settings& settings, Log log) {
    const std::string &replayed = settings.schedule_replay, &recorded = settings.schedule_record;
    // What the store restores, and when, depends on the drive.
    if (settings.prompt_store_bytes && !(replayed + recorded).empty())
        throw Error("a schedule is recorded or replayed only with ONEBIT_MOE_PROMPT_STORE=0");
    std::unique_ptr<Schedule> schedule =
        replayed.empty() ? make_measured_schedule(environment, seats, settings.schedule, log)
                         : std::make_unique<Replayer>(environment, seats, read_recording(environment, replayed), log);
    if (recorded.empty()) return schedule;
    return std::make_unique<Recorder>(std::move(schedule), seats,
                                      open_output(environment, "ONEBIT_MOE_SCHEDULE_RECORD", recorded), log);
}

}  // namespace moe
