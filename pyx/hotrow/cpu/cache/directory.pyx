"""The cache's memory: the banks' lines and slots, the pad, and finding a row in either. locking.pyx moves rows in."""

cimport cython
from libc.stdint cimport int64_t, uint16_t, uint64_t
from libc.stdlib cimport calloc, free
from libc.string cimport memset
from posix.mman cimport MAP_ANONYMOUS, MAP_FAILED, MAP_PRIVATE, PROT_READ, PROT_WRITE, madvise, mmap, munmap

from hotrow.cpu.cache.gate cimport lock_exclusive, make_rwlock, unlock
from hotrow.cpu.cache.pad cimport (PadRow, give_row, pad_find, pad_free, pad_record, pad_reindex, pad_row_bytes,
                                   pad_sweep)
from hotrow.cpu.cache.slots cimport (MOST_WAYS, SLOT_DIRTY, SLOT_IN_PAD, SLOT_LOCKS, cache_spot, cache_window_bits,
                                     fetch_soon, line_of, slots_of, spot_in, spot_set, spot_way, tags_of, word_load)
from hotrow.cpu.kernels.sets cimport Kernels
from hotrow.cpu.runtime.machine cimport load_kernels
from hotrow.cpu.runtime.rounding cimport round_up


cdef extern from *:
    """
    #include <sys/mman.h>
    #ifndef __linux__
    #define MADV_HUGEPAGE MADV_NORMAL
    #define MADV_WIPEONFORK MADV_NORMAL
    #endif
    """
    int MADV_HUGEPAGE, MADV_WIPEONFORK

cdef const Kernels* kernels = <const Kernels*>load_kernels("sets")

WAYS = MOST_WAYS
SLOT_BYTES = sizeof(Slot) + sizeof(uint16_t)


def set_and_way(uint64_t key, uint64_t sets, int ways):
    """The set that a key belongs to, and the way that it prefers."""
    cdef uint64_t spot = cache_spot(key, sets, cache_window_bits(sets))
    return spot_set(spot), spot_way(spot, ways)


cdef int64_t _tag_bytes(int ways) noexcept:
    return round_up(ways * sizeof(uint16_t), sizeof(uint64_t))


cdef int64_t _set_bytes(int ways) noexcept:
    return _tag_bytes(ways) + ways * sizeof(Slot)


cdef void _sweep(Directory directory, uint64_t kept, bint renamed) noexcept nogil:
    cdef int64_t rows = 0
    cdef int stripe
    for stripe in range(STRIPES):
        if pad_sweep(&directory.pad[stripe], kept, directory.spares_of, directory.record_bytes,
                     &directory.counts.pad_bytes) or renamed:
            pad_reindex(&directory.pad[stripe])
        rows += directory.pad[stripe].count
    directory.counts.pad_rows = rows


@cython.final
cdef class Directory:
    """Empty banks, laid out as a `CachePlan` says. Unless `inherited`, a forked child does not get their memory."""

    def __cinit__(self, plan, bint inherited):
        make_rwlock(&self.lock)
        make_rwlock(&self.states)
        self.sampler = Sampler(plan)
        self.bank_count, self.lines = len(plan.banks), sum([planned.lines for planned in plan.banks])
        self.table_count = sum([len(planned.first_keys) for planned in plan.banks])
        self.banks = <Bank*>calloc(self.bank_count, sizeof(Bank))
        self.members = <Member*>calloc(2 * self.table_count, sizeof(Member))
        self.record_bytes = <int64_t*>calloc(self.table_count, sizeof(int64_t))
        self.spares_of = <Spares**>calloc(self.table_count, sizeof(Spares*))
        line_bytes = round_up(sum([planned.lines * planned.line_bytes for planned in plan.banks]), 64)
        set_bytes = sum([round_up(planned.sets * _set_bytes(planned.ways), 64) for planned in plan.banks])
        self.memory_bytes = line_bytes + set_bytes + MOST_WAYS * sizeof(uint16_t)
        self.memory = <char*>mmap(NULL, self.memory_bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0)
        if self.memory == MAP_FAILED or not (self.banks and self.members and self.record_bytes and self.spares_of):
            raise MemoryError(f"cannot allocate a row cache of {plan.bytes:,} bytes")
        madvise(self.memory, self.memory_bytes, MADV_HUGEPAGE)
        if not inherited:
            # Otherwise each DataLoader worker would make the parent copy every page that it writes next.
            madvise(self.memory, self.memory_bytes, MADV_WIPEONFORK)

        self.ordered_members = self.members + self.table_count
        cdef Member* member = self.ordered_members
        cdef Bank* bank = self.banks
        cdef char* records = self.memory
        cdef char* metadata = self.memory + <int64_t>line_bytes
        for planned in plan.banks:
            bank[0] = Bank(metadata, records, planned.sets, planned.line_bytes, _tag_bytes(planned.ways),
                           _set_bytes(planned.ways), planned.ways, cache_window_bits(planned.sets),
                           self.sampler.banks[bank - self.banks].sampled_sets)
            metadata += round_up(bank.sets * bank.set_bytes, 64)
            records += bank.sets * bank.ways * bank.line_bytes
            for table, first_key in planned.first_keys.items():
                member[0] = Member(bank, first_key, table)
                self.members[member.table] = member[0]
                self.record_bytes[member.table] = bank.line_bytes
                member += 1
            bank += 1

    def __dealloc__(self):
        cdef int stripe
        for stripe in range(STRIPES):
            pad_free(&self.pad[stripe], self.spares != NULL)
        if self.memory != NULL and self.memory != MAP_FAILED:
            munmap(self.memory, self.memory_bytes)
        free(self.banks)
        free(self.members)
        free(self.record_bytes)
        free(self.spares_of)
        free(self.spares)

    cdef void prefetch_set(self, int64_t table, int64_t row_id) noexcept nogil:
        cdef const Bank* bank = self.members[table].bank
        fetch_soon(tags_of(bank, spot_set(spot_in(bank, self.members[table].first_key + row_id))))

    cdef Slot* slot_of(self, int64_t table, int64_t row_id, char** record) noexcept nogil:
        """A row's slot, in a line or in the pad, or NULL. Nobody may be assigning places."""
        cdef const Bank* bank = self.members[table].bank
        cdef uint64_t key = self.members[table].first_key + row_id
        cdef uint64_t set_number = spot_set(spot_in(bank, key))
        cdef int way = kernels.find_way(bank, set_number, key)
        if way >= 0:
            record[0] = line_of(bank, set_number, word_load(&slots_of(bank, set_number)[way].state))
            return slots_of(bank, set_number) + way
        cdef PadRow* row = pad_find(&self.pad[set_number % STRIPES], table, row_id)
        if row:
            record[0] = pad_record(row)
        return &row.slot if row else NULL

    cdef void sweep_pad(self) noexcept nogil:
        """Frees the rows that are neither locked nor dirty."""
        lock_exclusive(&self.lock)
        _sweep(self, SLOT_LOCKS | SLOT_DIRTY, False)
        unlock(&self.lock)

    cdef void refile_pad(self) noexcept nogil:
        """For a holder of `lock` who has given rows of the pad other ids, or freed them by clearing their state."""
        _sweep(self, SLOT_IN_PAD, True)

    cdef int borrow_pad(self, lender) except -1:
        """From now on the pad has only the rows that it is lent. It must be empty."""
        self.spares, self.lender = <Spares*>calloc(self.bank_count, sizeof(Spares)), lender
        if self.spares == NULL:
            raise MemoryError
        for table in range(self.table_count):
            self.spares_of[table] = self.spares + (self.members[table].bank - self.banks)
        return 0

    cdef void lend_rows(self, int64_t bank, char* memory, int64_t size) noexcept:
        cdef int64_t number, each = pad_row_bytes(self.banks[bank].line_bytes)
        with nogil:
            lock_exclusive(&self.lock)
            for number in range(size // each - 1, -1, -1):
                give_row(self.spares + bank, <PadRow*>(memory + number * each))
            unlock(&self.lock)

    cdef bint return_pad(self) noexcept:
        """Gives up all that it was lent, if none of that is in use."""
        cdef bint empty
        with nogil:
            lock_exclusive(&self.lock)
            empty = self.counts.pad_rows == 0
            memset(self.spares, 0, empty * self.bank_count * sizeof(Spares))
            unlock(&self.lock)
        return empty
