// The real machine. Each folder beside this file implements it for one system, and nothing else calls the system.
#pragma once

#include "engine/os/connection.h"
#include "engine/os/environment.h"

namespace moe {

// Never destroyed.
Environment& system_environment();

// Files.

// The very file that the C library has open, whatever has its name by now. It was opened as `path`, if that is known.
SharedFile share_file(int descriptor, const std::string& path);
void stop_read_ahead(int descriptor);
// Its full path, size and time. The prompt store's keys hold this text, so it must not change.
std::string stamp_file(const std::string& path);

// The process.

Variables process_variables();
uint64_t process_id();
// Where a process can be forked, the child calls this first.
void call_in_forked_child(void (*action)());
// Call before any thread starts. When the user asks the process to stop, `last_words` runs on a thread of its own,
// and the process then exits with 0.
void call_on_stop(std::function<void()> last_words);

// The network.

using NativeSocket = intptr_t;
// The flags for send(), with which a peer that has gone is an error and no signal.
extern const int kQuietSend;

class Listener {
public:
    virtual ~Listener() = default;
    // Throws an Error.
    virtual std::unique_ptr<Connection> accept() = 0;
};

// Throws an Error.
std::unique_ptr<Listener> listen_on(const std::string& host, int port);
// The socket stays its owner's, to close before or after this. Throws an Error.
std::unique_ptr<Connection> share_socket(NativeSocket socket);
// As Connection::set_patience(). It also bounds connecting, and has the system probe a link that is idle.
void set_socket_patience(NativeSocket socket, uint64_t ns);

}  // namespace moe
