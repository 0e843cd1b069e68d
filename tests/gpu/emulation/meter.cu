#include <array>
#include <string>

#include "launch.cuh"
#include "meter.h"

namespace hotrow {
namespace {

// An entry's function is a bare pointer, so each idle one needs a wrapper of its own.
constexpr int MOST_IDLE = 32;
Entry* idle_entries[MOST_IDLE];
decltype(Entry::call) own_calls[MOST_IDLE];

template <int SLOT>
int64_t call_idly(const Argument* arguments, void* stream) {
    struct Idle {
        Idle() { emulation::idle_launches = true; }
        ~Idle() { emulation::idle_launches = false; }
    } meanwhile;
    return own_calls[SLOT](arguments, stream);
}

template <int... SLOTS>
auto wrapper_for(int slot, std::integer_sequence<int, SLOTS...>) {
    return std::array{call_idly<SLOTS>...}.at(slot);
}

// From now on the launches of these functions do nothing, and only theirs. Each name is between spaces.
void set_idle(cudaStream_t, HostBytes names) {
    for (int slot = 0; slot < MOST_IDLE; ++slot)
        if (Entry* entry = std::exchange(idle_entries[slot], nullptr)) entry->call = own_calls[slot];
    const std::string listed(static_cast<const char*>(names.data), names.size);
    int slot = 0;
    for (const Entry* entry = exported::entries(); entry; entry = entry->next) {
        if (listed.find(' ' + std::string(entry->name) + ' ') == listed.npos) continue;
        const auto wrapper = wrapper_for(slot, std::make_integer_sequence<int, MOST_IDLE>{});
        idle_entries[slot] = const_cast<Entry*>(entry);
        own_calls[slot] = std::exchange(idle_entries[slot]->call, wrapper);
        ++slot;
    }
}
HOTROW_EXPORT(set_idle);

int64_t count_launches(cudaStream_t) { return emulation::launches; }
HOTROW_EXPORT(count_launches);

int64_t nanoseconds_in_kernels(cudaStream_t, bool own) {
    return own ? emulation::own_nanoseconds : emulation::nanoseconds.load();
}
HOTROW_EXPORT(nanoseconds_in_kernels);

__global__ void transfer_kernel(void* to, const void* from, int64_t bytes) { memcpy(to, from, bytes); }

// A copy between the host and the device, which counts as a launch.
void transfer(cudaStream_t stream, Array to, Array from, int64_t bytes) {
    launch(transfer_kernel, {bytes > 0, 1, stream}, to.data, from.data, bytes);
}
HOTROW_EXPORT(transfer);

}  // namespace
}  // namespace hotrow
