#include <arpa/inet.h>
#include <fcntl.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sys/socket.h>
#include <unistd.h>

#include "platform/platform.h"

namespace moe {
namespace {

void set_option(int socket, int level, int name, int value) {
    setsockopt(socket, level, name, &value, sizeof value);
}

template <class Byte, class Transfer>
bool transfer_all(Byte* data, size_t size, Transfer transfer) {
    for (size_t done = 0; done < size;) {
        const ssize_t count = transfer(data + done, size - done);
        if (count == 0 || (count < 0 && errno != EINTR)) return false;
        done += std::max<ssize_t>(count, 0);
    }
    return true;
}

class TcpConnection final : public Connection {
public:
    explicit TcpConnection(int socket) : socket_(socket) { set_option(socket_, IPPROTO_TCP, TCP_NODELAY, 1); }
    ~TcpConnection() override { close(socket_); }

    bool send(const void* data, size_t size) override {
        return transfer_all(static_cast<const char*>(data), size,
                            [&](const char* from, size_t left) { return ::send(socket_, from, left, kQuietSend); });
    }

    bool receive(void* data, size_t size) override {
        return transfer_all(static_cast<char*>(data), size,
                            [&](char* into, size_t left) { return recv(socket_, into, left, 0); });
    }

    void set_patience(uint64_t ns) override { set_socket_patience(socket_, ns); }

    bool hung_up() override {
        pollfd watched = {socket_, POLLRDHUP, 0};
        return poll(&watched, 1, 0) > 0;
    }

    void shut_down() override { shutdown(socket_, SHUT_RDWR); }

private:
    const int socket_;
};

class TcpListener final : public Listener {
public:
    TcpListener(const std::string& host, int port) {
        sockaddr_in address = {AF_INET, htons(uint16_t(port)), {}, {}};
        if (inet_pton(AF_INET, host.c_str(), &address.sin_addr) != 1) throw Error(host + " is not an IPv4 address");
        socket_ = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
        set_option(socket_, SOL_SOCKET, SO_REUSEADDR, 1);
        if (bind(socket_, reinterpret_cast<sockaddr*>(&address), sizeof address) == 0 && listen(socket_, 8) == 0)
            return;
        const std::string cause = describe_errno(errno);
        close(socket_);
        throw Error(cause);
    }
    ~TcpListener() override { close(socket_); }

    std::unique_ptr<Connection> accept() override {
        for (;;) {
            const int peer = accept4(socket_, nullptr, nullptr, SOCK_CLOEXEC);
            if (peer >= 0) return std::make_unique<TcpConnection>(peer);
            if (errno != EINTR && errno != ECONNABORTED && errno != EPROTO) throw Error(describe_errno(errno));
        }
    }

private:
    int socket_;
};

}  // namespace

const int kQuietSend = MSG_NOSIGNAL;

std::unique_ptr<Listener> listen_on(const std::string& host, int port) {
    return std::make_unique<TcpListener>(host, port);
}

std::unique_ptr<Connection> share_socket(NativeSocket socket) {
    const int own = fcntl(int(socket), F_DUPFD_CLOEXEC, 0);
    if (own < 0) throw Error("cannot use a connection: " + describe_errno(errno));
    return std::make_unique<TcpConnection>(own);
}

void set_socket_patience(NativeSocket native, uint64_t ns) {
    const int socket = int(native);
    set_option(socket, SOL_SOCKET, SO_KEEPALIVE, ns > 0);
    set_option(socket, IPPROTO_TCP, TCP_KEEPIDLE, 1);
    set_option(socket, IPPROTO_TCP, TCP_KEEPINTVL, 1);
    set_option(socket, IPPROTO_TCP, TCP_USER_TIMEOUT, int(ns / kMillisecond));
    const timeval limit = {time_t(ns / kSecond), suseconds_t(ns % kSecond / kMicrosecond)};
    setsockopt(socket, SOL_SOCKET, SO_RCVTIMEO, &limit, sizeof limit);
}

}  // namespace moe
