"""The kernel's page cache as a second tier: which segments it should hold, and copying from them.

The process has one budget, a part of the memory that is to spare, and gives it to the newest of its segments. Those
are mapped, and are read and written through the page cache. All others keep to direct I/O, which a page fault could not
match: it reads one page at a time. A thread that lives while there is work loads the files that join, and drops those
that leave.

Our own code never touches a mapping, since a file that has been cut short or cannot be read would then raise SIGBUS.
The kernel copies for us, many records in one call, and returns an error instead.

The kernel may also take pages back. A copy that had to wait for the disk shows that; the budget then shrinks, and grows
again slowly.
"""

from pathlib import Path

from libc.stdint cimport INT64_MAX, int64_t
from posix.mman cimport MADV_DONTNEED, MADV_RANDOM, MAP_FAILED, MAP_SHARED, PROT_READ, madvise, mmap, munmap
from posix.time cimport CLOCK_MONOTONIC, clock_gettime, timespec

from hotrow.cpu.runtime.rounding cimport ceil_div, round_up
from hotrow.cpu.store.spare cimport spare_bytes
from hotrow.cpu.store.system cimport (
    PAGE,
    atomic_add,
    atomic_store,
    copy_pieces,
    drop_pages,
    expect_whole_reads,
    is_in_memory,
    keep_from_children,
    major_faults,
    pthread_atfork,
    pthread_cond_broadcast,
    pthread_cond_init,
    pthread_cond_t,
    pthread_cond_wait,
    pthread_create,
    pthread_detach,
    pthread_mutex_init,
    pthread_mutex_lock,
    pthread_mutex_t,
    pthread_mutex_unlock,
    pthread_t,
)

from hotrow.cpu.runtime.memory import memory_gauges, page_cache_limit


cdef enum:
    LOOK_EVERY_MS = 500
    RECOVERY_MS = 60_000  # in which a budget that has shrunk grows by its own size, or at least by
    LEAST_RECOVERY = 256 << 20
    BYTES_PER_READ = 256 << 10  # what a read from the disk earns: a few stray ones do not load a large file
    STEP_BYTES = 8 << 20  # loaded or dropped at a time; closing a file waits for that
    LARGEST_PAGE = 64 << 10
    SAMPLES = 32
    MOST_FAULTS = 3  # in one copy. So few cost about what direct reads would, and bring their pages back

# All of this is under `_lock`.
cdef pthread_mutex_t _lock
cdef pthread_cond_t _step_done
cdef Mapping _files  # stands at both ends of their ring: its `older` is the newest
cdef Mapping* _in_hand = NULL  # of the thread
cdef bint _has_thread = False
cdef bytes _gauges_owner
cdef const char* _gauges
cdef int64_t _limit = 0  # the user's
cdef int64_t _affordable = 0  # of the spare memory
cdef int64_t _ceiling = INT64_MAX // 2  # what the kernel has let us keep
cdef int64_t _looked_at = 0  # in ms; also read without the lock


cdef int64_t _now() noexcept nogil:
    cdef timespec now
    clock_gettime(CLOCK_MONOTONIC, &now)
    return now.tv_sec * 1000 + now.tv_nsec // 1_000_000


cdef inline int64_t _budget() noexcept nogil:
    return min(_limit, _affordable, _ceiling)


cdef inline int64_t _length(const Mapping* mapping) noexcept nogil:
    """With one page that is past the file's end."""
    return round_up(mapping.capacity, LARGEST_PAGE) + LARGEST_PAGE


cdef int64_t _kept_bytes(const Mapping* newer_than) noexcept nogil:
    cdef const Mapping* mapping = _files.older
    cdef int64_t total = 0
    while mapping != newer_than:
        total += atomic_load(&mapping.size) if is_kept(mapping) else 0
        mapping = mapping.older
    return total


cdef void _touch(char* start, int64_t size) noexcept nogil:
    """Brings pages in, and into the page table, without which a prefetch does nothing."""
    cdef Piece pieces[MOST_PIECES]
    cdef char unused[MOST_PIECES]
    cdef int64_t first = 0, i, count, pages = ceil_div(size, PAGE)
    while first < pages:
        count = min(pages - first, <int64_t>MOST_PIECES)
        for i in range(count):
            pieces[i] = Piece(start + (first + i) * PAGE, 1)
        copy_pieces(pieces, count, unused, count)
        first += count


cdef void _load(const Mapping* mapping, int64_t offset, int64_t size) noexcept nogil:
    """Through a mapping of its own, because only there may a fault read more than its page."""
    cdef char* window = <char*>mmap(NULL, size, PROT_READ, MAP_SHARED, mapping.fd, offset)
    if window != MAP_FAILED:
        keep_from_children(window, size)
        expect_whole_reads(window, size)
        _touch(window, size)
        munmap(window, size)
    _touch(mapping.address + offset, size)


cdef void _drop(const Mapping* mapping, int64_t offset, int64_t size) noexcept nogil:
    """Or the kernel would prefer these much used pages to new ones. Those that another process has mapped stay."""
    madvise(mapping.address + offset, size, MADV_DONTNEED)
    drop_pages(mapping.fd, offset, size)


cdef Mapping* _newest_in(int64_t state) noexcept nogil:
    cdef Mapping* mapping = _files.older
    while mapping != &_files and mapping.state != state:
        mapping = mapping.older
    return NULL if mapping == &_files else mapping


cdef void* _load_and_drop(void* unused) noexcept nogil:
    global _in_hand, _has_thread
    cdef Mapping* mapping
    cdef int64_t offset, size
    cdef bint leaves
    pthread_mutex_lock(&_lock)
    while True:
        mapping = _newest_in(LEAVING)
        leaves = mapping != NULL
        mapping = mapping if leaves else _newest_in(LOADING)
        if mapping == NULL:
            break
        offset, size = mapping.done, min(atomic_load(&mapping.size) - mapping.done, <int64_t>STEP_BYTES)
        if size <= 0:
            atomic_store(&mapping.state, UNCACHED if leaves else RESIDENT)
            continue
        _in_hand, mapping.done = mapping, offset + STEP_BYTES
        pthread_mutex_unlock(&_lock)
        if leaves:
            _drop(mapping, offset, size)
        else:
            _load(mapping, offset, size)
        pthread_mutex_lock(&_lock)
        _in_hand = NULL
        pthread_cond_broadcast(&_step_done)
    _has_thread = False
    pthread_cond_broadcast(&_step_done)
    pthread_mutex_unlock(&_lock)
    return NULL


cdef void _start_thread() noexcept nogil:
    global _has_thread
    cdef pthread_t thread
    if not _has_thread and (_newest_in(LEAVING) or _newest_in(LOADING)):
        _has_thread = pthread_create(&thread, NULL, _load_and_drop, NULL) == 0
        if _has_thread:
            pthread_detach(thread)


cdef inline void _begin(Mapping* mapping, int64_t state) noexcept nogil:
    mapping.done = 0
    atomic_store(&mapping.state, state)


cdef void _fit_budget() noexcept nogil:
    cdef Mapping* mapping = _files.older
    cdef int64_t total = 0
    while mapping != &_files:
        if is_kept(mapping):
            total += atomic_load(&mapping.size)
            if total >= _budget():
                _begin(mapping, LEAVING)
        mapping = mapping.older
    _start_thread()


cdef void _look() noexcept nogil:
    global _affordable, _ceiling
    cdef int64_t now = _now(), spare = spare_bytes(_gauges, _kept_bytes(&_files))
    _affordable = spare // 4 * 3  # the rest is for other files, and for what programs allocate before the next look
    if _ceiling < _affordable:
        _ceiling += max(_ceiling, <int64_t>LEAST_RECOVERY) // RECOVERY_MS * (now - _looked_at)
    atomic_store(&_looked_at, now)
    _fit_budget()


cdef void watch_memory() noexcept nogil:
    if _now() - atomic_load(&_looked_at) >= LOOK_EVERY_MS:
        pthread_mutex_lock(&_lock)
        if _now() - _looked_at >= LOOK_EVERY_MS:
            _look()
        pthread_mutex_unlock(&_lock)


cdef bint _seems_resident(const Mapping* mapping) noexcept nogil:
    """About a file that the user may not write, Linux says so of every page: even of one past its end."""
    cdef int64_t i, pages = ceil_div(mapping.size, LARGEST_PAGE), samples = min(pages, <int64_t>SAMPLES)
    for i in range(samples):
        if not is_in_memory(mapping.address + (2 * i + 1) * pages // (2 * samples) * LARGEST_PAGE):
            return False
    return not is_in_memory(mapping.address + _length(mapping) - LARGEST_PAGE)


cdef bint _map(Mapping* mapping, int64_t size) noexcept nogil:
    """Unless the newer files leave no room for so many bytes of it."""
    if mapping.state != UNCACHED or _kept_bytes(mapping) + size >= _budget():
        return False
    cdef void* address
    if mapping.address == NULL:
        address = mmap(NULL, _length(mapping), PROT_READ, MAP_SHARED, mapping.fd, 0)
        if address == MAP_FAILED:
            return False
        madvise(address, _length(mapping), MADV_RANDOM)
        mapping.address = <char*>address
    return True


cdef void open_mapping(Mapping* mapping, int fd, int64_t size, int64_t capacity, bint wanted) noexcept nogil:
    watch_memory()
    pthread_mutex_lock(&_lock)
    mapping[0] = Mapping(UNCACHED, NULL, capacity, size, 0, 0, fd, &_files, _files.older)
    _files.older.newer = mapping
    _files.older = mapping
    if wanted and _map(mapping, capacity):
        _begin(mapping, RESIDENT)
        _fit_budget()
    pthread_mutex_unlock(&_lock)


cdef void close_mapping(Mapping* mapping) noexcept nogil:
    if mapping.newer == NULL:
        return
    pthread_mutex_lock(&_lock)
    mapping.newer.older, mapping.older.newer = mapping.older, mapping.newer
    while _in_hand == mapping:
        pthread_cond_wait(&_step_done, &_lock)
    pthread_mutex_unlock(&_lock)
    if mapping.address:
        munmap(mapping.address, _length(mapping))
    mapping.state, mapping.address, mapping.newer = UNCACHED, NULL, NULL


cdef void note_write(Mapping* mapping, int64_t offset, int64_t size) noexcept nogil:
    atomic_store(&mapping.size, offset + size)
    if is_kept(mapping):
        _touch(mapping.address + offset, size)
    watch_memory()


cdef void note_reads(Mapping* mapping, int64_t count) noexcept nogil:
    if atomic_load(&mapping.state) != UNCACHED or mapping.newer == NULL:
        return
    cdef int64_t credit = atomic_add(&mapping.credit, count * BYTES_PER_READ)
    cdef bint earned = credit >= mapping.size
    if not earned and credit > count * BYTES_PER_READ:  # the first read asks whether the file is there already
        return
    pthread_mutex_lock(&_lock)
    atomic_store(&mapping.credit, 1 if earned else credit)
    if _map(mapping, mapping.size):
        _begin(mapping, RESIDENT if _seems_resident(mapping) else LOADING if earned else UNCACHED)
        _fit_budget()
    pthread_mutex_unlock(&_lock)


cdef void _back_off() noexcept nogil:
    """Nobody knows which pages have gone, so every file is loaded again: that is quick where they are still there."""
    global _ceiling
    cdef Mapping* mapping
    pthread_mutex_lock(&_lock)
    if _newest_in(RESIDENT):  # or another thread has just done this
        _ceiling = _kept_bytes(&_files) // 4 * 3
        mapping = _files.older
        while mapping != &_files:
            if is_kept(mapping):
                _begin(mapping, LOADING)
            mapping = mapping.older
        _look()
    pthread_mutex_unlock(&_lock)


cdef bint copy_resident(const Piece* pieces, int count, char* to, int64_t size, int64_t* faults) noexcept nogil:
    cdef int64_t before = major_faults() if faults[0] < 0 else faults[0]
    cdef bint copied = copy_pieces(pieces, count, to, size)
    faults[0] = major_faults()
    if faults[0] - before > MOST_FAULTS:
        _back_off()
    return copied


def set_limit(int64_t limit):
    """Sets the most bytes of files that the process keeps in the page cache, and returns the limit before."""
    global _limit
    cdef char source = 0, target = 0
    cdef Piece piece = Piece(&source, 1)
    cdef int64_t before
    with nogil:
        pthread_mutex_lock(&_lock)
        before, _limit = _limit, limit if copy_pieces(&piece, 1, &target, 1) else 0  # a sandbox may forbid the call
        _fit_budget()
        pthread_mutex_unlock(&_lock)
    return before


def set_machine(root):
    """Starts to watch the memory of the machine whose /proc and /sys are under `root`."""
    global _gauges_owner, _gauges, _ceiling
    cdef bytes gauges = b"".join([each + b"\0" for each in memory_gauges(root)])
    cdef const char* strings = gauges
    with nogil:
        pthread_mutex_lock(&_lock)
        _gauges, _ceiling = strings, INT64_MAX // 2
        _look()
        pthread_mutex_unlock(&_lock)
    _gauges_owner = gauges


def settle():
    """Waits until no file is being loaded or dropped. Returns the bytes of those that are kept, and the budget."""
    cdef int64_t kept, budget
    with nogil:
        pthread_mutex_lock(&_lock)
        _start_thread()
        while _has_thread:
            pthread_cond_wait(&_step_done, &_lock)
        kept, budget = _kept_bytes(&_files), _budget()
        pthread_mutex_unlock(&_lock)
    return kept, budget


cdef void _before_fork() noexcept nogil:
    pthread_mutex_lock(&_lock)


cdef void _after_fork() noexcept nogil:
    pthread_mutex_unlock(&_lock)


cdef void _start_without_thread() noexcept nogil:
    global _in_hand, _has_thread
    _in_hand, _has_thread = NULL, False
    pthread_mutex_init(&_lock, NULL)
    pthread_cond_init(&_step_done, NULL)


_files.newer = _files.older = &_files
_start_without_thread()
pthread_atfork(_before_fork, _after_fork, _start_without_thread)
set_machine(Path("/"))
set_limit(page_cache_limit())
