// How much RAM and how many cores the process can take.
#include <bitset>

#include "platform/windows/system.h"

namespace moe {
namespace {

std::vector<std::string> page_file_setting() {
    wchar_t text[4096] = {};
    DWORD size = sizeof text - 2 * sizeof(wchar_t);
    RegGetValueW(HKEY_LOCAL_MACHINE, LR"(SYSTEM\CurrentControlSet\Control\Session Manager\Memory Management)",
                 L"PagingFiles", RRF_RT_REG_MULTI_SZ, nullptr, text, &size);
    std::vector<std::string> lines;
    for (const wchar_t* line = text; *line; line += wcslen(line) + 1) lines.push_back(to_utf8(line));
    return lines;
}

// A question mark is Windows' own drive.
DriveSpace space_on(char letter) {
    wchar_t root[MAX_PATH] = {wchar_t(letter), L':', L'\\'};
    if (letter == '?') GetSystemDirectoryW(root, MAX_PATH);
    ULARGE_INTEGER free = {}, total = {};
    GetDiskFreeSpaceExW(root, nullptr, &total, &free);
    return {total.QuadPart, free.QuadPart};
}

}  // namespace

// A line is a path, with the least and the most in MiB if the user chose them. If not, Windows lets the file grow to
// three times the RAM, but at most an eighth of its drive.
uint64_t page_file_growth(const std::vector<std::string>& lines, uint64_t ram, uint64_t present,
                          const std::function<DriveSpace(char letter)>& space) {
    uint64_t most = 0, free = 0;
    for (const std::string& line : lines) {
        const DriveSpace drive = space(line[0]);
        const uint64_t chosen = strtoull(std::string(split(line, ' ').back()).c_str(), nullptr, 10) * MiB;
        most += chosen ? chosen : std::min(std::max(3 * ram, 4 * GiB), drive.total / 8);
        free += drive.free;
    }
    return std::min(minus(most, present), free);
}

HostMemory read_host_memory() {
    MEMORYSTATUSEX status = {};
    status.dwLength = sizeof status;
    if (!GlobalMemoryStatusEx(&status)) fail_to("read", "Windows' memory figures");
    const uint64_t ram = status.ullTotalPhys, limit = status.ullTotalPageFile;
    // The system's own limit is about the RAM even with no page file, so this one is a job's.
    if (limit < ram - ram / 8) return {limit, status.ullAvailPhys, true, status.ullAvailPageFile};
    static const uint64_t highest = limit + page_file_growth(page_file_setting(), ram, minus(limit, ram), space_on);
    return {ram, status.ullAvailPhys, false, status.ullAvailPageFile + minus(highest, limit)};
}

// A mask covers only one group of 64.
int usable_cores() {
    DWORD_PTR allowed = 0, all = 0;
    GetProcessAffinityMask(GetCurrentProcess(), &allowed, &all);
    return int(allowed == all ? GetActiveProcessorCount(ALL_PROCESSOR_GROUPS) : std::bitset<64>(allowed).count());
}

}  // namespace moe
