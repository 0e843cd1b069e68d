"""Memory for the pages of an index, which are 1 to 255 CPU cache lines long and keep changing their length.

Pages of one length lie end to end in a *pile* of equal chunks. A page that is given back leaves a hole for the next one
to take. Where holes gather, the pile's last pages move into them, so memory follows what is in use and never fragments.
"""

from libc.stdint cimport int64_t, uint8_t, uint16_t, uint32_t
from libc.stdlib cimport free
from libc.string cimport memcpy, memset
from posix.stdlib cimport posix_memalign

from hotrow.cpu.runtime.pool cimport map_huge_pages, unmap_huge_pages
from hotrow.cpu.store.system cimport pthread_mutex_init, pthread_mutex_lock, pthread_mutex_t, pthread_mutex_unlock


cdef enum:
    LINE = 64
    MOST_LINES = 255
    CHUNK_LINES = 512  # the first is its header
    SLAB_BYTES = 2 << 20
    FIRST_SLAB_AT = 32 << 20  # bytes of chunks, from which an idle huge page hardly counts
    MOST_HOLES = 16

cdef struct Page:
    uint32_t table
    uint32_t number
    uint16_t count
    uint8_t lines
    uint8_t key_bits
    uint8_t value_bits

cdef struct Hole:
    Page page  # with no lines
    bint gone  # the pile has shrunk past it
    Hole* next

cdef struct Chunk:
    Chunk* below  # in its pile, or among the spare ones
    Chunk* older  # among the allocations; only the first chunk of a slab is one
    bint starts_slab

cdef struct Pile:
    Chunk* top
    Hole* holes
    int used  # pages in the top chunk
    int hole_count

cdef struct Arena:
    Pile piles[MOST_LINES + 1]
    Chunk* spare
    Chunk* newest
    int64_t bytes
    bint untidy
    pthread_mutex_t lock

ctypedef void (*Moved)(void* owner, Page* page) noexcept nogil


cdef inline void clear_arena(Arena* arena) noexcept nogil:
    """Also makes one of zeros ready for use."""
    cdef Chunk* chunk
    while arena.newest:
        chunk, arena.newest = arena.newest, arena.newest.older
        if chunk.starts_slab:
            unmap_huge_pages(chunk, SLAB_BYTES)
        else:
            free(chunk)
    memset(arena, 0, sizeof(Arena))
    pthread_mutex_init(&arena.lock, NULL)


cdef inline void _keep_spare(Arena* arena, Chunk* chunk) noexcept nogil:
    chunk.below, arena.spare = arena.spare, chunk


cdef inline bint _add_chunks(Arena* arena) noexcept nogil:
    cdef bint slab = arena.bytes >= FIRST_SLAB_AT
    cdef int64_t i, size = SLAB_BYTES if slab else CHUNK_LINES * LINE
    cdef void* memory = map_huge_pages(size) if slab else NULL
    if memory == NULL and (slab or posix_memalign(&memory, LINE, size)):
        return False
    (<Chunk*>memory)[0] = Chunk(NULL, arena.newest, slab)
    arena.newest = <Chunk*>memory
    arena.bytes += size
    for i in range(size // (CHUNK_LINES * LINE)):
        _keep_spare(arena, <Chunk*>(<char*>memory + i * CHUNK_LINES * LINE))
    return True


cdef inline Page* _last_page(const Pile* pile, int lines) noexcept nogil:
    return <Page*>(<char*>pile.top + (1 + (pile.used - 1) * lines) * LINE)


cdef inline Page* take_page(Arena* arena, int lines) noexcept nogil:
    """NULL when memory runs out. Threads may take pages and give them back at the same time."""
    cdef Pile* pile = arena.piles + lines
    cdef Page* page = NULL
    cdef Chunk* chunk
    pthread_mutex_lock(&arena.lock)
    if pile.holes:
        page, pile.holes = &pile.holes.page, pile.holes.next
        pile.hole_count -= 1
    elif pile.top and 1 + (pile.used + 1) * lines <= CHUNK_LINES:
        pile.used += 1
        page = _last_page(pile, lines)
    elif arena.spare or _add_chunks(arena):
        chunk, arena.spare = arena.spare, arena.spare.below
        chunk.below, pile.top, pile.used = pile.top, chunk, 1
        page = _last_page(pile, lines)
    pthread_mutex_unlock(&arena.lock)
    if page:
        page.lines = lines
    return page


cdef inline void give_page_back(Arena* arena, Page* page) noexcept nogil:
    cdef Pile* pile = arena.piles + page.lines
    cdef Hole* hole = <Hole*>page
    if page.lines == 0:
        return
    pthread_mutex_lock(&arena.lock)
    hole.page.lines, hole.gone, hole.next, pile.holes = 0, False, pile.holes, hole
    pile.hole_count += 1
    arena.untidy |= pile.hole_count > MOST_HOLES
    pthread_mutex_unlock(&arena.lock)


cdef inline void _fill_holes(Arena* arena, int lines, Moved moved, void* owner) noexcept nogil:
    cdef Pile* pile = arena.piles + lines
    cdef Hole* hole
    cdef Page* last
    cdef Chunk* emptied
    while pile.holes:
        hole, pile.holes = pile.holes, pile.holes.next
        while not hole.gone:
            last = _last_page(pile, lines)
            pile.used -= 1
            if pile.used == 0:
                emptied, pile.top, pile.used = pile.top, pile.top.below, (CHUNK_LINES - 1) // lines
                _keep_spare(arena, emptied)
            if last.lines:
                moved(owner, <Page*>memcpy(hole, last, lines * LINE))
                break
            (<Hole*>last).gone = True
    pile.hole_count = 0


cdef inline void tidy(Arena* arena, Moved moved, void* owner) noexcept nogil:
    """May move any page, and tells its owner. No other thread may be using the arena."""
    cdef int lines
    for lines in range(1, MOST_LINES + 1 if arena.untidy else 0):
        if arena.piles[lines].hole_count > MOST_HOLES:
            _fill_holes(arena, lines, moved, owner)
    arena.untidy = False
