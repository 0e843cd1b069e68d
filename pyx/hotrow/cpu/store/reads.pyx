"""Reading many extents at once, to keep the device's queue full.

Direct reads go through Linux native AIO. Reads through the page cache, which AIO would do one at a time, and reads on
systems without AIO, are shared among threads that live for the call. Each call borrows a queue, that is an AIO context
and its buffer, from a list that the whole process shares: contexts are slow to destroy.
"""

from libc.errno cimport EINTR, errno
from libc.stdint cimport int64_t
from libc.stdlib cimport calloc

from hotrow.cpu.runtime.pool cimport map_huge_pages, unmap_huge_pages
from hotrow.cpu.runtime.rounding cimport clamp, round_up
from hotrow.cpu.store.segment cimport read_at
from hotrow.cpu.store.system cimport (
    PAGE,
    AioEvent,
    AioRequest,
    aio_destroy,
    aio_prepare,
    aio_setup,
    aio_submit,
    aio_wait,
    atomic_add,
    keep_from_children,
    pthread_atfork,
    pthread_create,
    pthread_join,
    pthread_mutex_init,
    pthread_mutex_lock,
    pthread_mutex_t,
    pthread_mutex_unlock,
    pthread_t,
)
from hotrow.cpu.store.types cimport NO_FAULT, OUT_OF_MEMORY, SYSTEM_ERROR, Fault, fail


cdef enum:
    DEPTH = 256
    BURST = 32  # reads submitted by one system call
    BUFFER_BYTES = 4 << 20
    MOST_THREADS = 32
    READS_PER_THREAD = 16

cdef struct Queue:
    Queue* next_idle
    unsigned long context  # 0 without AIO
    char* buffer
    int64_t buffer_bytes

cdef struct Reads:
    const Extent* extents
    int64_t count
    Deliver deliver
    void* job
    char* buffer  # in `lanes` parts of `lane_bytes`, one for each read in flight
    int64_t lane_bytes
    int lanes
    int64_t taken

cdef struct Reader:
    Reads* reads
    int lane
    pthread_t thread
    Fault fault

cdef Queue* _idle = NULL
cdef pthread_mutex_t _idle_lock


cdef void _forget_queues() noexcept nogil:
    """A forked child inherits neither the contexts nor the buffers."""
    global _idle
    _idle = NULL
    pthread_mutex_init(&_idle_lock, NULL)


_forget_queues()
pthread_atfork(NULL, NULL, _forget_queues)


cdef Queue* _borrow_queue() noexcept nogil:
    global _idle
    pthread_mutex_lock(&_idle_lock)
    cdef Queue* queue = _idle
    if queue:
        _idle = queue.next_idle
    pthread_mutex_unlock(&_idle_lock)
    return queue if queue else <Queue*>calloc(1, sizeof(Queue))


cdef void _return_queue(Queue* queue) noexcept nogil:
    global _idle
    pthread_mutex_lock(&_idle_lock)
    queue.next_idle = _idle
    _idle = queue
    pthread_mutex_unlock(&_idle_lock)


cdef bint _fit_buffer(Queue* queue, int64_t size) noexcept nogil:
    if size <= queue.buffer_bytes:
        return True
    cdef char* buffer = <char*>map_huge_pages(size)
    if buffer == NULL:
        return False
    # After a fork, copy-on-write could otherwise send a read in flight to the child's page.
    keep_from_children(buffer, size)
    if queue.buffer:
        unmap_huge_pages(queue.buffer, queue.buffer_bytes)
    queue.buffer = buffer
    queue.buffer_bytes = size
    return True


cdef int _read_now(const Reads* reads, const Extent* extent, int lane, Fault* fault) noexcept nogil:
    cdef char* data = reads.buffer + lane * reads.lane_bytes
    if read_at(extent.segment, data, extent.size, extent.offset, fault) < 0:
        return -1
    reads.deliver(reads.job, extent, data)
    return 0


cdef void* _read_in_turn(void* argument) noexcept nogil:
    cdef Reader* reader = <Reader*>argument
    cdef Reads* reads = reader.reads
    cdef int64_t taken
    while True:
        taken = atomic_add(&reads.taken, 1)
        if taken > reads.count or _read_now(reads, reads.extents + taken - 1, reader.lane, &reader.fault) < 0:
            return NULL


cdef int _read_on_threads(Reads* reads, Fault* fault) noexcept nogil:
    cdef Reader readers[MOST_THREADS]
    cdef int lane, started = 1, status = 0
    cdef int threads = clamp(reads.count // READS_PER_THREAD, 1, min(reads.lanes, <int>MOST_THREADS))
    for lane in range(threads):
        readers[lane].reads = reads
        readers[lane].lane = lane
        readers[lane].fault.kind = NO_FAULT
    while started < threads and pthread_create(&readers[started].thread, NULL, _read_in_turn, readers + started) == 0:
        started += 1
    _read_in_turn(readers)
    for lane in range(started):
        if lane:
            pthread_join(readers[lane].thread, NULL)
        if readers[lane].fault.kind != NO_FAULT:
            fault[0] = readers[lane].fault
            status = -1
    return status


cdef int _submit(const Reads* reads, Queue* queue, const int* lanes, int count) noexcept nogil:
    """Starts the next extents in these lanes, and returns how many the kernel took."""
    cdef AioRequest requests[BURST]
    cdef AioRequest* pointers[BURST]
    cdef const Extent* extent
    cdef int i
    for i in range(count):
        extent = reads.extents + reads.taken + i
        pointers[i] = requests + i
        aio_prepare(pointers[i], extent.segment.fd, reads.buffer + lanes[i] * reads.lane_bytes, extent.size,
                    extent.offset, (reads.taken + i) * DEPTH + lanes[i])
    return max(aio_submit(queue.context, count, pointers), 0)


cdef int _finish(const Reads* reads, const AioEvent* event, Fault* fault) noexcept nogil:
    cdef const Extent* extent = reads.extents + event.tag // DEPTH
    cdef int lane = event.tag % DEPTH
    if event.result != extent.size:
        return _read_now(reads, extent, lane, fault)  # succeeds, or finds out what is wrong
    reads.deliver(reads.job, extent, reads.buffer + lane * reads.lane_bytes)
    return 0


cdef int _read_by_aio(Reads* reads, Queue* queue, Fault* fault) noexcept nogil:
    cdef AioEvent events[DEPTH]
    cdef int lanes[DEPTH]  # those from `flying` on are free
    cdef int i, count, flying = 0, status = 0
    for i in range(reads.lanes):
        lanes[i] = i
    # After a fault nothing more is started, but the reads in flight still own the buffer.
    while flying or (status == 0 and reads.taken < reads.count):
        count = 0 if status else min(reads.count - reads.taken, reads.lanes - flying, <int>BURST)
        if count:
            count = _submit(reads, queue, lanes + flying, count)
            if count == 0:
                status = _read_now(reads, reads.extents + reads.taken, lanes[flying], fault)
            flying += count
            reads.taken += max(count, 1)
            continue
        count = aio_wait(queue.context, min(flying, <int>BURST), DEPTH, events)
        if count < 0 and errno != EINTR:
            fail(fault, SYSTEM_ERROR, reads.extents.segment.number, errno)
            aio_destroy(queue.context)
            queue.context = 0
            return -1
        for i in range(count):
            status = status or _finish(reads, events + i, fault)
            flying -= 1
            lanes[flying] = events[i].tag % DEPTH
    return status


cdef int read_extents(const Extent* extents, int64_t count, Deliver deliver, void* job, Fault* fault) noexcept nogil:
    cdef Reads reads = Reads(extents, count, deliver, job, NULL, PAGE, 0, 0)
    cdef bint asynchronous = count > 1
    cdef int64_t i
    for i in range(count):
        reads.lane_bytes = max(reads.lane_bytes, extents[i].size)
        asynchronous &= extents[i].segment.alignment > 1
    reads.lane_bytes = round_up(reads.lane_bytes, PAGE)

    cdef Queue* queue = _borrow_queue()
    if queue == NULL:
        return fail(fault, OUT_OF_MEMORY)
    cdef int status
    if _fit_buffer(queue, round_up(reads.lane_bytes, BUFFER_BYTES)):
        reads.buffer = queue.buffer
        reads.lanes = min(queue.buffer_bytes // reads.lane_bytes, <int64_t>DEPTH)
        if asynchronous and (queue.context or aio_setup(DEPTH, &queue.context) == 0):
            status = _read_by_aio(&reads, queue, fault)
        else:
            status = _read_on_threads(&reads, fault)
    else:
        status = fail(fault, OUT_OF_MEMORY)
    _return_queue(queue)
    return status
