// Which of the requests that could go into the next batch do, and when a long prompt's batch steps aside for the
// others.
//
// The first is a *host*, and those are its *guests*. Their batches come to what they would just after the host's, so a
// schedule is all in the order of its steps, and can be replayed.
#pragma once

#include "conversations/seat.h"
#include "engine/base/settings.h"
#include "engine/os/environment.h"

namespace moe {

struct Step {
    std::vector<Seat*> seats;
    bool drafts = true;
    bool joins = false;  // the server's batches up to each checkpoint into one
    bool hosts = false;
    bool has_guests = false;  // from its start
};

class Schedule {
public:
    using Prompt = std::function<Marks()>;

    virtual ~Schedule() = default;

    // Whether a request may have a seat yet, and then that it has one.
    virtual bool is_due(const Prompt&) { return true; }
    virtual void seated(const Seat&, const Prompt&) {}
    // Whether a prompt gets a checkpoint where it parts from an earlier one, which ends a batch there.
    virtual bool marks_partings() const { return true; }

    // The last step is over. False if nothing is to be decided yet.
    virtual bool begin_round() = 0;
    // `more_soon`: another request waits only for the drive.
    virtual Step next(const std::vector<Seat*>& ready, bool more_soon) = 0;

    // A host has done that share of its batch. `news`: a request has come that could be its guest.
    virtual bool wants_aside(double share, bool news) = 0;
    // Rounds follow, for as long as it stays aside.
    virtual void begin_aside() = 0;
    virtual bool stays_aside() = 0;
    virtual void end_aside() = 0;
};

// As the settings say. Throws an Error if a recording cannot be written or read.
std::unique_ptr<Schedule> make_schedule(Environment& environment, Seats& seats, const Settings& settings, Log log);

std::unique_ptr<Schedule> make_measured_schedule(Environment& environment, Seats& seats, ScheduleMode mode, Log log);

}  // namespace moe
