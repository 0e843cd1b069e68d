// What the emulation has been asked to run, for bench/host_time.py.
#pragma once

#include <atomic>
#include <cstdint>

namespace emulation {

inline std::atomic<int64_t> launches;
inline std::atomic<int64_t> nanoseconds;  // of processor time, in kernels
inline thread_local int64_t own_nanoseconds;
inline thread_local bool idle_launches;  // this thread's do nothing

}  // namespace emulation
