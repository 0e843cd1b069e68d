"""An exact map from the ids of several tables to small numbers, in little more than the bits that tell them apart.

It is a linear hash. The low bits of an id's hash are the number of its *page*, and so are not stored. A page has the
next eight bits of each entry side by side, as *tags*, which are searched 64 at a time. The rest of each hash and its
value are packed from the page's end backwards, in as many bits as they need. A page is only as long as its entries, and
one page splits whenever a table has gained a page's worth of rows: no insertion moves more than a few hundred entries.

A probe reads memory three times in a row: the list of pages, the tags, and the entry. So probes come in batches, whose
three stages run some way apart, each prefetching for the next.
"""

import os

from libc.stdint cimport int64_t, uint8_t, uint64_t
from libc.stdlib cimport calloc, free, realloc
from libc.string cimport memcpy, memset

from hotrow.cpu.store.pages cimport LINE, MOST_LINES, clear_arena, give_page_back, take_page, tidy
from hotrow.cpu.store.system cimport equal_bytes, lowest_bit, prefetch


cdef enum:
    ROWS_PER_PAGE = 104
    HEADER = 13  # the fields of a Page, without its padding
    AHEAD = 12
    GUESSES = 16  # a ring of more than AHEAD
    LONGEST_RUN = 32

cdef struct Address:
    Page** page
    uint64_t rest  # of the hash
    int level

cdef struct Guess:
    # The positions of the first and the last entry that have a tag, or -1. Few pages have it three times.
    int first
    int last

cdef extern from *:
    "static char no_entries[64] __attribute__((aligned(64)));"
    char no_entries[LINE]  # stands for every page that has no memory


cdef inline Address _address(const Index* index, const Probe* probe) noexcept nogil:
    cdef const PageList* table = index.tables + probe.table
    cdef int level = level_of(table, probe.hash)
    return Address(table.pages + (probe.hash & ((<uint64_t>1 << level) - 1)), probe.hash >> level, level)


cdef inline uint8_t* _tags(const Page* page) noexcept nogil:
    return <uint8_t*>page + <int>HEADER


cdef inline int _entry_end(const Page* page, int position) noexcept nogil:
    """In bits from the page's start. An entry is its value and then its key."""
    return 8 * LINE * page.lines - position * (page.key_bits + page.value_bits)


# A field is reached through the word that ends with it, which never leaves the page.
cdef inline uint64_t _field(const Page* page, int end, int bits) noexcept nogil:
    cdef uint64_t word = 0
    memcpy(&word, <const char*>page + ((end + 7) >> 3) - 8, 8)
    return word << (-end & 7) >> (64 - bits)


cdef inline void _set_field(Page* page, int end, int bits, uint64_t value) noexcept nogil:
    cdef char* at = <char*>page + ((end + 7) >> 3) - 8
    cdef int shift = 64 - bits - (-end & 7)
    cdef uint64_t word = 0
    memcpy(&word, at, 8)
    word = word & ~(((<uint64_t>1 << bits) - 1) << shift) | value << shift
    memcpy(at, &word, 8)


cdef inline uint64_t _rest_at(const Page* page, int position) noexcept nogil:
    return _field(page, _entry_end(page, position), page.key_bits) << 8 | _tags(page)[position]


cdef inline int64_t _value_at(const Page* page, int position) noexcept nogil:
    return _field(page, _entry_end(page, position) - page.key_bits, page.value_bits)


cdef inline void _set_entry(Page* page, int position, uint64_t rest, int64_t value) noexcept nogil:
    cdef int end = _entry_end(page, position), key_bits = page.key_bits, value_bits = page.value_bits
    if key_bits + value_bits <= 57:
        _set_field(page, end, key_bits + value_bits, rest >> 8 << value_bits | value)
    else:
        _set_field(page, end, key_bits, rest >> 8)
        _set_field(page, end - key_bits, value_bits, value)
    _tags(page)[position] = <uint8_t>rest


cdef inline int _lines_for(int count, int entry_bits) noexcept nogil:
    return (8 * HEADER + count * (8 + entry_bits) + 8 * LINE - 1) // (8 * LINE)


cdef inline uint64_t _matches(const Page* page, int start, uint8_t tag) noexcept nogil:
    """Among the tags in the line that begins `start` bytes into the page."""
    cdef uint64_t found = equal_bytes(<const char*>page + start, tag)
    found &= <uint64_t>-1 << (<int>HEADER if start == 0 else 0)
    return found & <uint64_t>-1 >> max(start + LINE - HEADER - page.count, 0)


cdef inline int _position(const Page* page, uint64_t rest) noexcept nogil:
    cdef int position, start = 0
    cdef uint64_t found
    while start < HEADER + page.count:
        found = _matches(page, start, <uint8_t>rest)
        while found:
            position = start + lowest_bit(found) - HEADER
            if _rest_at(page, position) == rest:
                return position
            found &= found - 1
        start += LINE
    return -1


cdef inline void _prefetch_entry(const Page* page, int position) noexcept nogil:
    cdef const char* end = <const char*>page + (_entry_end(page, position) >> 3)
    prefetch(end - 1)
    prefetch(end - 12)


cdef inline void _prefetch_tags(const Index* index, const Probe* probe) noexcept nogil:
    """As many as a page of its level is likely to have."""
    cdef Address at = _address(index, probe)
    cdef int64_t line, last = HEADER + (index.tables[probe.table].rows >> at.level) * 9 // 8
    for line in range(4):
        prefetch(<char*>at.page[0] + min(line * LINE, last))


cdef inline Guess _guess(const Page* page, uint8_t tag) noexcept nogil:
    """It has no branch on what it finds, which would be mispredicted."""
    cdef int first = MOST_ENTRIES, last = -1, start = 0
    cdef uint64_t found
    while start < HEADER + page.count:
        found = _matches(page, start, tag)
        first = min(first, (start - HEADER + lowest_bit(found | <uint64_t>1 << 63)) | (found == 0) * 0xFFFF)
        last = max(last, (start - HEADER + bit_length(found | 1) - 1) | -<int>(found == 0))
        start += LINE
    return Guess(min(first, last), last)


cdef inline void _prefetch(const Index* index, const Probe* probes, int64_t turn, int64_t count, Guess* guesses,
                           bint adds) noexcept nogil:
    cdef Address at
    cdef Guess guess
    if 0 <= turn + 3 * AHEAD < count:
        prefetch(_address(index, probes + turn + 3 * AHEAD).page)
    if 0 <= turn + 2 * AHEAD < count:
        _prefetch_tags(index, probes + turn + 2 * AHEAD)
    if 0 <= turn + AHEAD < count:
        at = _address(index, probes + turn + <int>AHEAD)
        guess = guesses[(turn + AHEAD) % GUESSES] = _guess(at.page[0], <uint8_t>at.rest)
        if adds and guess.last < 0:
            _prefetch_entry(at.page[0], at.page[0].count)
        _prefetch_entry(at.page[0], max(guess.first, 0))
        _prefetch_entry(at.page[0], max(guess.last, 0))


cdef inline int _position_by(const Page* page, uint64_t rest, Guess guess) noexcept nogil:
    """The guess may be out of date."""
    cdef int position
    if 0 <= guess.last < page.count:
        position = guess.last ^ (guess.last ^ guess.first) & -<int>(_rest_at(page, guess.first) == rest)
        if _rest_at(page, position) == rest:
            return position
    return _position(page, rest)


cdef int _unpack(const Page* page, Probe* entries) noexcept nogil:
    """Each entry's `hash` is only the rest of it."""
    cdef int position
    for position in range(page.count):
        entries[position] = Probe(_rest_at(page, position), _value_at(page, position), page.table)
    return page.count


cdef Page* _new_page(Index* index, int64_t table, int64_t number, int level, int room) noexcept nogil:
    cdef int key_bits = max(index.tables[table].hash_bits - level - 8, 1)
    cdef int lines = _lines_for(room, key_bits + index.value_bits)
    cdef Page* page = take_page(&index.arena, lines) if lines <= MOST_LINES and room <= MOST_ENTRIES else NULL
    if page:
        page[0] = Page(table, number, 0, lines, key_bits, index.value_bits)
    return page


cdef bint _resize(Index* index, int64_t table, Address at, int room) noexcept nogil:
    """Replaces a page by one with room for so many entries, in the widths that the index now uses."""
    cdef Page* old = at.page[0]
    cdef Page* new = _new_page(index, table, at.page - index.tables[table].pages, at.level, room)
    cdef int position, packed = (old.count * (old.key_bits + old.value_bits) + 7) // 8
    if new == NULL:
        return False
    if new.key_bits == old.key_bits and new.value_bits == old.value_bits:
        memcpy(_tags(new), _tags(old), old.count)
        memcpy(<char*>new + new.lines * LINE - packed, <char*>old + old.lines * LINE - packed, packed)
    else:
        for position in range(old.count):
            _set_entry(new, position, _rest_at(old, position), _value_at(old, position))
    new.count, at.page[0] = old.count, new
    give_page_back(&index.arena, old)
    return True


cdef inline bint _exchange(Index* index, Probe* probe, Guess guess) noexcept nogil:
    cdef Address at = _address(index, probe)
    cdef Page* page = at.page[0]
    cdef int position = _position_by(page, at.rest, guess), room = page.count + (position < 0)
    cdef int expected = index.tables[probe.table].expected >> at.level
    cdef int64_t value = probe.value, old = ABSENT if position < 0 else _value_at(page, position)
    if position >= 0 and <uint64_t>value >> page.value_bits == 0:
        _set_field(page, _entry_end(page, position) - page.key_bits, page.value_bits, value)
    elif value == ABSENT:
        if position >= 0:
            page.count -= 1
            _set_entry(page, position, _rest_at(page, page.count), _value_at(page, page.count))
            room = max(<int>page.count, expected)
            if _lines_for(room + 4, page.key_bits + page.value_bits) < page.lines:
                _resize(index, probe.table, at, room)  # without memory it stays as it is
    else:
        if (
            value >> page.value_bits
            or at.rest >> 8 >> page.key_bits
            or _lines_for(room, page.key_bits + page.value_bits) > page.lines
        ):
            if not _resize(index, probe.table, at, max(room, expected)):
                return False
            page = at.page[0]
        _set_entry(page, page.count if position < 0 else position, at.rest, value)
        page.count = room
    probe.value = old
    return True


cdef bint _lengthen(Index* index, PageList* table, int64_t capacity) noexcept nogil:
    cdef Page** pages = <Page**>realloc(table.pages, capacity * sizeof(Page*))
    if pages:
        index.list_bytes += (capacity - table.capacity) * sizeof(Page*)
        table.pages, table.capacity = pages, capacity
    return pages != NULL


cdef bint _split(Index* index, int64_t number) noexcept nogil:
    cdef PageList* table = index.tables + number
    if table.count == table.capacity and not _lengthen(index, table, table.count + table.count // 8 + 1):
        return False
    cdef int position, half, level = bit_length(table.count), leaving = 0
    cdef int64_t source = table.count - (<int64_t>1 << (level - 1))
    cdef Page* old = table.pages[source]
    cdef Page* halves[2]
    cdef uint64_t rest
    for position in range(old.count):
        leaving += _tags(old)[position] & 1
    halves[0] = _new_page(index, number, source, level, old.count - leaving)
    halves[1] = _new_page(index, number, table.count, level, leaving) if halves[0] else NULL
    if halves[1] == NULL:
        if halves[0]:
            give_page_back(&index.arena, halves[0])
        return False
    for position in range(old.count):
        rest = _rest_at(old, position)
        half = rest & 1
        _set_entry(halves[half], halves[half].count, rest >> 1, _value_at(old, position))
        halves[half].count += 1
    table.pages[source], table.pages[table.count] = halves[0], halves[1]
    table.count, table.level = table.count + 1, level
    give_page_back(&index.arena, old)
    return True


cdef inline bint _spread(Index* index, int64_t table, int64_t rows) noexcept nogil:
    while rows > index.tables[table].count * ROWS_PER_PAGE:
        if not _split(index, table):
            return False
    return True


cdef inline void _allow(Index* index, int64_t table, uint64_t hash, uint64_t value) noexcept nogil:
    """Values creep upwards. Widths that run ahead of them let pages widen as they grow, and not all in one step."""
    index.tables[table].hash_bits = max(index.tables[table].hash_bits, bit_length(hash))
    index.value_bits = max(index.value_bits, bit_length(value + value // 8))


cdef void _moved(void* index, Page* page) noexcept nogil:
    (<Index*>index).tables[page.table].pages[page.number] = page


cdef int open_index(Index* index, int64_t tables) except -1:
    """Of one that is all zeros. The salt keeps ids that somebody has chosen from crowding one page."""
    index.salt = int.from_bytes(os.urandom(8), "little")
    index.tables = <PageList*>calloc(tables + 1, sizeof(PageList))
    if index.tables == NULL:
        raise MemoryError
    for index.table_count in range(1, tables + 1):
        if not _lengthen(index, index.tables + index.table_count - 1, 1):
            raise MemoryError
    clear(index)
    return 0


cdef void close_index(Index* index) noexcept nogil:
    cdef int64_t table
    clear_arena(&index.arena)
    for table in range(index.table_count):
        free(index.tables[table].pages)
    free(index.tables)
    memset(index, 0, sizeof(Index))


cdef void clear(Index* index) noexcept nogil:
    cdef PageList* table
    cdef int64_t number
    clear_arena(&index.arena)
    index.value_bits = 1
    for number in range(index.table_count):
        table = index.tables + number
        _lengthen(index, table, 1)
        table[0] = PageList(table.pages, 1, table.capacity, 0, 0, 0, 0)
        table.pages[0] = <Page*>no_entries


cdef void find_all(const Index* index, Probe* probes, int64_t count) noexcept nogil:
    cdef Address at
    cdef int64_t turn
    cdef int position
    cdef Guess guesses[GUESSES]
    for turn in range(-3 * AHEAD, count):
        _prefetch(index, probes, turn, count, guesses, False)
        if turn >= 0:
            at, guess = _address(index, probes + turn), guesses[turn % GUESSES]
            position = -1 if guess.last < 0 else _position_by(at.page[0], at.rest, guess)
            probes[turn].value = ABSENT if position < 0 else _value_at(at.page[0], position)


cdef int64_t exchange_all(Index* index, Probe* probes, int64_t count) noexcept nogil:
    cdef Probe* probe
    cdef int64_t turn, done = 0
    cdef bint adds
    cdef Guess guesses[GUESSES]
    for turn in range(-3 * AHEAD, count):
        _prefetch(index, probes, turn, count, guesses, True)
        if turn < 0:
            continue
        probe, adds = probes + turn, probes[turn].value != ABSENT
        if adds:
            _allow(index, probe.table, probe.hash, probe.value)
        if not _spread(index, probe.table, index.tables[probe.table].rows):
            break
        if not _exchange(index, probe, guesses[turn % GUESSES]):
            break
        index.tables[probe.table].rows += adds - (probe.value != ABSENT)
        done += 1
    tidy(&index.arena, _moved, index)
    return done


cdef int list_page(const Index* index, int64_t table, int64_t number, Probe* entries) noexcept nogil:
    cdef int position, level = level_of(index.tables + table, number)
    cdef int count = _unpack(index.tables[table].pages[number], entries)
    for position in range(count):
        entries[position].hash = entries[position].hash << level | number
    return count


cdef bint expect(Index* index, int64_t number, int64_t rows) noexcept nogil:
    cdef PageList* table = index.tables + number
    cdef int64_t page, count = rows // ROWS_PER_PAGE + 1
    if not _lengthen(index, table, count):
        return False
    for page in range(count):
        table.pages[page] = <Page*>no_entries
    table.count, table.level = count, bit_length(count - 1)
    table.expected = rows
    return True


cdef bint make_room(Index* index, int64_t table, int64_t probes, uint64_t hash, uint64_t value) noexcept nogil:
    _allow(index, table, hash, value)
    cdef int64_t rows = index.tables[table].rows
    return _spread(index, table, max(rows, (rows + probes) // 3))  # many may be of the same ids


cdef inline void _prefetch_in_use(const Page* page) noexcept nogil:
    cdef int line
    for line in range(1, (HEADER + page.count) // LINE + 1):
        prefetch(<const char*>page + line * LINE)
    for line in range(_entry_end(page, page.count + 4) // (8 * LINE), page.lines):
        prefetch(<const char*>page + line * LINE)


cdef inline int _exchange_run(Index* index, Probe* probes, int64_t count) noexcept nogil:
    """Does the first few probes, while they set values in one page. Returns how many, or -1 when memory runs out.

    It searches for all before it writes any, since a search would wait for the write before it.
    """
    cdef Address at = _address(index, probes)
    cdef Page* page = at.page[0]
    cdef int positions[LONGEST_RUN]
    cdef uint64_t tag, seen = 0, mask = (<uint64_t>1 << at.level) - 1
    cdef int i, length = 0, room = page.count
    cdef int64_t value
    while length < min(count, <int64_t>LONGEST_RUN):
        tag = <uint64_t>1 << (probes[length].hash >> at.level & 63)  # the same id twice must not be in one run
        if (
            (probes[length].hash ^ probes.hash) & mask | <uint64_t>(probes[length].table ^ probes.table) | seen & tag
            | <uint64_t>probes[length].value >> page.value_bits | probes[length].hash >> at.level >> 8 >> page.key_bits
        ):
            break
        positions[length] = _position(page, probes[length].hash >> at.level)
        room += positions[length] < 0
        seen |= tag
        length += 1
    if length == 0:
        return 1 if _exchange(index, probes, Guess(-1, -1)) else -1
    if _lines_for(room, page.key_bits + page.value_bits) > page.lines:
        if not _resize(index, probes.table, at, room):
            return -1
        page = at.page[0]
    room = page.count
    for i in range(length):
        value, probes[i].value = probes[i].value, ABSENT if positions[i] < 0 else _value_at(page, positions[i])
        _set_entry(page, room if positions[i] < 0 else positions[i], probes[i].hash >> at.level, value)
        room += positions[i] < 0
    page.count = room
    return length


cdef bint exchange_part(Index* index, Probe* probes, int64_t count) noexcept nogil:
    cdef int64_t done = 0
    cdef int length = 0
    while done < count and length >= 0:
        prefetch(_address(index, probes + min(done + 4 * AHEAD, count - 1)).page[0])
        _prefetch_in_use(_address(index, probes + min(done + AHEAD, count - 1)).page[0])
        length = _exchange_run(index, probes + done, count - done)
        done += length
    return length >= 0


cdef void settle(Index* index) noexcept nogil:
    tidy(&index.arena, _moved, index)
