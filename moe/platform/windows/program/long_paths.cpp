// Linked into each program, for the files that upstream opens by itself. A manifest would lift the limit of 260
// characters only where a setting that is off by default allows it. This is the flag that Windows then sets, and which
// Go's runtime sets in the same way.
extern "C" __declspec(dllimport) unsigned char* RtlGetCurrentPeb();

namespace {

constexpr int kFlagsAt = 3, kLongPaths = 0x80;
[[maybe_unused]] const int flags = RtlGetCurrentPeb()[kFlagsAt] |= kLongPaths;

}  // namespace
