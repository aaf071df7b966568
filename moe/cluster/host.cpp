#include "cluster/host.h"

#include <cstring>
#include <mutex>
#include <utility>

namespace moe {
namespace {

constexpr uint64_t kPieceBytes = 4 * MiB;
constexpr const char* kImpossibleSize = "a message has an impossible size";

}  // namespace

Host::Host(Environment& environment, Connection& connection, Device& device, Session& session, Log log)
    : environment_(environment),
      connection_(connection),
      device_(device),
      session_(session),
      log_(std::move(log)),
      sending_(environment) {}

std::string Host::serve() {
    connection_.set_patience(kStrangerPatienceNs);
    const std::unique_ptr<Worker> beats = environment_.start_worker("moe-beat", [this] { return beat(); });
    std::string refusal;
    try {
        for (;;) {
            busy_ = false;
            serve_command(wire::plain_from<wire::Head>(receive(sizeof(wire::Head))));
            if (session_.opened() && !known_.exchange(true)) connection_.set_patience(wire::kPatienceNs);
        }
    } catch (const Left&) {
        const bool silent =
            environment_.now_ns() - heard_at_ > 0.9 * (known_ ? wire::kPatienceNs : kStrangerPatienceNs);
        refusal = overstayed_ ? "it has taken too long to show the model" : silent ? "it has gone silent" : "";
    } catch (const std::exception& error) {
        refusal = error.what();
    }
    connection_.shut_down();
    return refusal;
}

// A tunnel hides a cut link from the system, and so does a frozen process.
uint64_t Host::beat() {
    if (busy_) {
        const std::lock_guard held(sending_);
        connection_.send(&wire::kBeat, sizeof wire::kBeat);
    }
    if (!known_ &&
        (strangers_ns_ += busy_ ? wire::kBeatNs / 4 : wire::kBeatNs) > kStrangerStayNs) {  // its drive may be slow
        overstayed_ = true;
        connection_.shut_down();
    }
    return wire::kBeatNs;
}

// Memory is taken as the bytes come, not on the peer's word.
std::string Host::receive(uint64_t size) {
    std::string bytes;
    while (bytes.size() < size) {
        const size_t had = bytes.size();
        bytes.resize(had + std::min(size - had, kPieceBytes));
        heard_at_ = environment_.now_ns();
        if (!connection_.receive(&bytes[had], bytes.size() - had)) throw Left();
    }
    return bytes;
}

void Host::reply(std::string_view bytes) {
    const std::lock_guard held(sending_);
    const uint64_t size = bytes.size();
    heard_at_ = environment_.now_ns();
    if (!connection_.send(&size, sizeof size) || !connection_.send(bytes.data(), size)) throw Left();
}

void Host::serve_command(const wire::Head& head) {
    require(std::exchange(greeted_, true) != (head.command == wire::kHello), "it does not speak ggml's RPC protocol");
    if (head.command == wire::kMessage) return take_message(head.size);
    if (head.command == wire::kPing) {
        require(head.size == 0, kImpossibleSize);
        return reply({});
    }
    const std::optional<Device::Command> command = device_.describe(head.command);
    require(known_ || (command && command->is_question), "it has not shown that it runs this model with this pymoe");
    busy_ = known_.load();
    if (head.command == wire::kSetTensor || head.command == wire::kSetRuns) return take_tensor(head);
    if (head.command == wire::kForgetGraphs) {
        require(head.size == 0, kImpossibleSize);
        return device_.forget_graphs();
    }
    require(command.has_value(), "it asks for something that is not served, such as --split-mode tensor");
    require(head.size >= command->least_bytes && head.size <= command->most_bytes, kImpossibleSize);
    if (const std::optional<std::string> answer = device_.carry_out(head.command, receive(head.size))) reply(*answer);
}

void Host::take_message(uint64_t size) {
    const size_t before_text = 1 + device_.description_bytes();
    require(size >= before_text && size <= wire::kLongestText, kImpossibleSize);
    const std::string input = receive(size);
    busy_ = true;
    const bool wants_reply = input[0];
    DeviceTensor* const tensor = device_.find(std::string_view(input).substr(1, before_text - 1));
    Json answer;
    try {
        answer = session_.receive(parse_message(std::string_view(input).substr(before_text)), tensor);
    } catch (const std::exception& error) {
        if (!wants_reply) throw;
        log_(std::string("telling the server: ") + error.what());
        answer = {{"error", error.what()}};
    }
    if (wants_reply) reply(text_of(answer));
}

void Host::take_tensor(const wire::Head& head) {
    const bool in_runs = head.command == wire::kSetRuns;
    const uint64_t before_data = device_.description_bytes() + sizeof(wire::SetAt);
    require(head.size >= before_data, kImpossibleSize);
    uint64_t left = head.size - before_data;
    require(!in_runs || left % sizeof(wire::Run) == 0, kImpossibleSize);
    DeviceTensor* const tensor = device_.find(receive(device_.description_bytes()));
    require(tensor, "a message names a tensor outside its buffers");
    uint64_t offset = wire::plain_from<wire::SetAt>(receive(sizeof(wire::SetAt))).offset;
    const auto require_room = [&](uint64_t bytes) {
        require(offset <= tensor->bytes() && bytes <= tensor->bytes() - offset, "a message runs past its tensor");
    };
    const auto write = [&](std::string_view data) { tensor->write(std::exchange(offset, offset + data.size()), data); };
    require_room(in_runs ? left / sizeof(wire::Run) * sizeof(uint64_t) : left);

    std::string words;
    while (left > 0) {
        const std::string piece = receive(std::min(left, round_down(kPieceBytes, in_runs ? sizeof(wire::Run) : 1)));
        left -= piece.size();
        if (!in_runs) write(piece);
        for (size_t at = 0; in_runs && at < piece.size(); at += sizeof(wire::Run)) {
            const auto run = wire::plain_from<wire::Run>(std::string_view(piece).substr(at));
            const uint64_t word = run.word;
            require_room(words.size() + uint64_t(run.count) * sizeof word);
            for (uint64_t count = run.count; count > 0;) {
                const size_t had = words.size(), more = std::min(count, (kPieceBytes - had) / sizeof word);
                words.resize(had + more * sizeof word);
                for (size_t i = 0; i < more; ++i) memcpy(&words[had + i * sizeof word], &word, sizeof word);
                count -= more;
                if (words.size() == kPieceBytes) write(words), words.clear();
            }
        }
    }
    if (!words.empty()) write(words);
}

}  // namespace moe
