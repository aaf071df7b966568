#include "platform/windows/system.h"
// After winsock2.h, which it needs.
#include <ws2tcpip.h>

#include <atomic>

namespace moe {
namespace {

void start_sockets() {
    WSADATA unused;
    [[maybe_unused]] static const int started = WSAStartup(MAKEWORD(2, 2), &unused);
}

void set_option(SOCKET socket, int level, int name, DWORD value) {
    setsockopt(socket, level, name, reinterpret_cast<const char*>(&value), sizeof value);
}

SOCKET make_socket(WSAPROTOCOL_INFOW* shared) {
    return WSASocketW(AF_INET, SOCK_STREAM, IPPROTO_TCP, shared, 0, WSA_FLAG_OVERLAPPED | WSA_FLAG_NO_HANDLE_INHERIT);
}

template <class Byte, class Transfer>
bool transfer_all(Byte* data, size_t size, Transfer transfer) {
    for (size_t done = 0; done < size;) {
        const int count = transfer(data + done, int(std::min(size - done, MiB)));
        if (count <= 0) return false;
        done += count;
    }
    return true;
}

class TcpConnection final : public Connection {
public:
    explicit TcpConnection(SOCKET socket) : socket_(socket) { set_option(socket_, IPPROTO_TCP, TCP_NODELAY, 1); }
    ~TcpConnection() override { closesocket(socket_); }

    bool send(const void* data, size_t size) override {
        return transfer_all(static_cast<const char*>(data), size,
                            [&](const char* from, int left) { return ::send(socket_, from, left, 0); });
    }

    bool receive(void* data, size_t size) override {
        return transfer_all(static_cast<char*>(data), size,
                            [&](char* into, int left) { return recv(socket_, into, left, 0); });
    }

    void set_patience(uint64_t ns) override { set_socket_patience(socket_, ns); }

    bool hung_up() override {
        WSAPOLLFD watched = {socket_, POLLRDNORM, 0};
        return shut_ || (WSAPoll(&watched, 1, 0) > 0 && watched.revents & (POLLHUP | POLLERR));
    }

    // That alone would leave a receive waiting for the peer.
    void shut_down() override {
        shut_ = true;
        shutdown(socket_, SD_BOTH);
        CancelIoEx(reinterpret_cast<HANDLE>(socket_), nullptr);
    }

private:
    const SOCKET socket_;
    std::atomic<bool> shut_{false};
};

class TcpListener final : public Listener {
public:
    TcpListener(const std::string& host, int port) {
        sockaddr_in address = {AF_INET, htons(uint16_t(port)), {}, {}};
        if (inet_pton(AF_INET, host.c_str(), &address.sin_addr) != 1) throw Error(host + " is not an IPv4 address");
        socket_ = make_socket(nullptr);
        if (bind(socket_, reinterpret_cast<sockaddr*>(&address), sizeof address) == 0 && listen(socket_, 8) == 0)
            return;
        const std::string cause = describe_error(WSAGetLastError());
        closesocket(socket_);
        throw Error(cause);
    }
    ~TcpListener() override { closesocket(socket_); }

    std::unique_ptr<Connection> accept() override {
        for (;;) {
            const SOCKET peer = ::accept(socket_, nullptr, nullptr);
            if (peer != INVALID_SOCKET) return std::make_unique<TcpConnection>(peer);
            if (WSAGetLastError() != WSAECONNRESET) throw Error(describe_error(WSAGetLastError()));
        }
    }

private:
    SOCKET socket_;
};

}  // namespace

const int kQuietSend = 0;

std::unique_ptr<Listener> listen_on(const std::string& host, int port) {
    start_sockets();
    return std::make_unique<TcpListener>(host, port);
}

std::unique_ptr<Connection> share_socket(NativeSocket socket) {
    WSAPROTOCOL_INFOW shared;
    const SOCKET own =
        WSADuplicateSocketW(socket, GetCurrentProcessId(), &shared) == 0 ? make_socket(&shared) : INVALID_SOCKET;
    if (own == INVALID_SOCKET) throw Error("cannot use a connection: " + describe_error(WSAGetLastError()));
    return std::make_unique<TcpConnection>(own);
}

void set_socket_patience(NativeSocket socket, uint64_t ns) {
    const DWORD seconds = DWORD(round_up(ns, kSecond) / kSecond);
    set_option(socket, SOL_SOCKET, SO_KEEPALIVE, ns > 0);
    set_option(socket, IPPROTO_TCP, TCP_KEEPIDLE, 1);
    set_option(socket, IPPROTO_TCP, TCP_KEEPINTVL, 1);
    set_option(socket, IPPROTO_TCP, TCP_KEEPCNT, std::clamp<DWORD>(seconds, 1, 255));
    set_option(socket, IPPROTO_TCP, TCP_MAXRT, seconds);
    for (const int way : {SO_RCVTIMEO, SO_SNDTIMEO}) set_option(socket, SOL_SOCKET, way, DWORD(ns / kMillisecond));
}

}  // namespace moe
