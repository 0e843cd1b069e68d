from libc.stdint cimport int64_t


# Does one item of work. `worker` is below the team size and unique among running tasks: use it to pick scratch
# memory, never to pick work, for OpenMP may grant fewer threads than asked.
ctypedef void (*Task)(void* job, int64_t item, int worker) noexcept nogil

# How many threads a call should use: one for each `grain` of `work`, up to the limit. Needs the GIL.
cdef int team_size(double work, double grain) except -1

# Threads take items as they become free: for items of unequal cost.
cdef void for_each(Task task, void* job, int64_t items, int team) noexcept nogil

# Each thread takes one run of items, the same in every call, so that its data stays in its cache.
cdef void for_each_static(Task task, void* job, int64_t items, int team) noexcept nogil
