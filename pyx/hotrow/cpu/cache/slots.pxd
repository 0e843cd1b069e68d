"""The cache's slots, and the atomic steps that lock and unlock one. The rules are in policy.h."""

from libc.stdint cimport int32_t, int64_t, uint16_t, uint32_t, uint64_t


cdef extern from "hotrow/cpu/cache/policy.h" nogil:
    enum:
        MOST_WAYS
        GROUP_WAYS
    const uint64_t SLOT_READY, SLOT_LOADING, SLOT_DIRTY, SLOT_IN_PAD, SLOT_ABSENT
    const uint64_t SLOT_ONE_USE, SLOT_ONE_LINE, SLOT_ONE_LOCK, SLOT_LOCKS, COST_OF_LOCKED
    int cache_window_bits(uint64_t sets)
    uint64_t cache_spot(uint64_t key, uint64_t sets, int window_bits)
    uint32_t spot_set(uint64_t spot)
    int spot_way(uint64_t spot, int ways)
    uint16_t cache_tag(uint64_t key)
    int slot_line(uint64_t state)
    bint is_stamped(uint64_t state, uint32_t now)
    bint is_locked_by(uint64_t state, uint32_t now)
    uint64_t slot_used(uint64_t state, uint32_t now, uint64_t use)
    uint64_t slot_cost(uint64_t state, uint32_t clock, int patience)
    uint64_t slot_rank(uint64_t state, uint32_t clock, int patience, int way, int preferred)
    int ranked_way(uint64_t rank, int preferred)
    bint halves_uses(uint64_t key, uint32_t now, int patience)
    uint64_t forgotten_uses(uint64_t state)

cdef extern from * nogil:
    """
    #define word_load(word) __atomic_load_n(word, __ATOMIC_ACQUIRE)
    #define word_add(word, amount) __atomic_add_fetch(word, amount, __ATOMIC_ACQ_REL)
    #define word_set_bits(word, bits) ((void)__atomic_or_fetch(word, bits, __ATOMIC_ACQ_REL))
    #define word_clear_bits(word, bits) ((void)__atomic_and_fetch(word, ~(bits), __ATOMIC_ACQ_REL))
    #define word_replace(word, old, new) \\
        __atomic_compare_exchange_n(word, old, new, 0, __ATOMIC_ACQ_REL, __ATOMIC_ACQUIRE)
    #define fetch_soon(memory) __builtin_prefetch(memory)
    """
    uint64_t word_load(const uint64_t* word)
    uint64_t word_add(uint64_t* word, uint64_t amount)
    void word_set_bits(uint64_t* word, uint64_t bits)
    void word_clear_bits(uint64_t* word, uint64_t bits)
    # Fails, and updates `old`, if the word has another value.
    bint word_replace(uint64_t* word, uint64_t* old, uint64_t new)
    void fetch_soon(const void* memory)


cdef struct Slot:
    uint64_t key
    uint64_t state

cdef struct Bank:
    # The sets that tables with records of one size share.
    char* metadata  # each set's tags and then its slots, which so share a page; MOST_WAYS tags are always readable
    char* lines  # [ways, sets]: a set hands out its lines in order, so that few rows touch few pages
    int64_t sets
    int64_t line_bytes
    int64_t tag_bytes  # of a set, as is the next
    int64_t set_bytes
    int ways
    int window_bits
    uint32_t sampled_sets

cdef enum:
    SPAN_IDS = 2048

cdef struct Span:
    # A run of at most SPAN_IDS of one table's ids, and what probing it found.
    int64_t start
    int64_t stop
    int64_t hits
    int64_t misses
    int64_t newly_locked
    int64_t samples
    int32_t table

cdef union Finding:
    # A span has one for each id. Its hits fill them from the start, and its misses from the end.
    Slot* hit
    int64_t missed_position

cdef struct Probing:
    # What the probes of a batch's spans share. The arrays have an entry for each id.
    const int64_t* ids
    int64_t* places
    Finding* findings
    uint16_t* sampled  # from a span's start on, where in it the ids of sampled sets are
    uint64_t use
    uint32_t now
    bint undisturbed
    bint guesses  # whether most rows are in their preferred group of slots

cdef enum:
    ALREADY_MINE = 0
    SHARED_LOCK
    FIRST_LOCK


cdef inline uint16_t* tags_of(const Bank* bank, int64_t set_number) noexcept nogil:
    return <uint16_t*>(bank.metadata + set_number * bank.set_bytes)


cdef inline Slot* slots_of(const Bank* bank, int64_t set_number) noexcept nogil:
    return <Slot*>(bank.metadata + set_number * bank.set_bytes + bank.tag_bytes)


cdef inline uint64_t spot_in(const Bank* bank, uint64_t key) noexcept nogil:
    return cache_spot(key, bank.sets, bank.window_bits)


cdef inline char* line_of(const Bank* bank, int64_t set_number, uint64_t state) noexcept nogil:
    return bank.lines + (slot_line(state) * bank.sets + set_number) * bank.line_bytes


cdef inline int lock_slot(Slot* slot, uint32_t now, uint64_t use) noexcept nogil:
    """Stamps and locks a slot for the batch whose timestamp is `now`, unless that batch was the last to do so."""
    cdef uint64_t state = word_load(&slot.state)
    while not is_locked_by(state, now):
        if word_replace(&slot.state, &state, slot_used(state, now, use) + SLOT_ONE_LOCK):
            return SHARED_LOCK if state & SLOT_LOCKS else FIRST_LOCK
    return ALREADY_MINE


cdef inline int lock_slot_undisturbed(Slot* slot, uint32_t now, uint64_t use) noexcept nogil:
    """`lock_slot`, for when no other thread can change the slot and the batch has not locked it."""
    cdef uint64_t state = slot.state
    slot.state = slot_used(state, now, use) + SLOT_ONE_LOCK
    return SHARED_LOCK if state & SLOT_LOCKS else FIRST_LOCK


cdef inline uint64_t unlock_slot(Slot* slot, bint changed, bint undisturbed) noexcept nogil:
    """Returns the new state. A row that was forgotten while locked may be loaded again at any time."""
    if undisturbed and word_load(&slot.state) & SLOT_READY:
        slot.state = (slot.state | (SLOT_DIRTY if changed else 0)) - SLOT_ONE_LOCK
        return slot.state
    if changed and not word_load(&slot.state) & SLOT_DIRTY:
        word_set_bits(&slot.state, SLOT_DIRTY)
    return word_add(&slot.state, -SLOT_ONE_LOCK)
