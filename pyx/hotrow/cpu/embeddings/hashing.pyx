"""The hash behind `hash_ids`, which can never change: rows on disk are found through it.

Text is its UTF-8 bytes through 64-bit FNV-1a; an integer is its own 64 bits. Either is then scrambled as in rules.h and
taken modulo the number of rows.
"""

from cpython.buffer cimport PyBUF_SIMPLE, PyBuffer_Release, PyObject_GetBuffer
from cpython.unicode cimport PyUnicode_AsUTF8AndSize
from libc.stdint cimport UINT64_MAX, int32_t, int64_t, uint8_t, uint16_t, uint32_t, uint64_t
from libc.string cimport memcpy, memset

from hotrow.cpu.embeddings.queries cimport data_of, new_vector
from hotrow.cpu.runtime.arrays cimport contiguous
from hotrow.cpu.runtime.dtypes cimport INT64, load_index
from hotrow.cpu.runtime.pool cimport Block, new_block
from hotrow.cpu.runtime.rounding cimport ceil_div
from hotrow.cpu.runtime.threads cimport for_each_static, team_size
from hotrow.cpu.runtime.views cimport View


cdef extern from "hotrow/shared/rules.h" nogil:
    uint64_t row_key(uint64_t key, int64_t id)
    ctypedef unsigned long long uint128 "unsigned __int128"

cdef extern from *:
    const uint64_t FNV_START "0xcbf29ce484222325ULL"
    const uint64_t FNV_PRIME "0x100000001b3ULL"

cdef enum:
    CHUNK = 4096
    TEXT_CHUNK = 512
    SIZE_CLASSES = 128
    VIEW_BYTES = 16  # Arrow's view: a length, then up to 12 bytes; or 4 of them, a buffer's number and an offset
    MOST_BYTES_IN_VIEW = 12

cdef struct Modulus:
    uint64_t divisor
    uint64_t reciprocal

cdef struct Job:
    const uint64_t* values
    int64_t* ids
    int64_t count
    Modulus rows

cdef struct Bytes:
    const uint8_t* data
    int64_t size

cdef struct TextJob:
    const uint8_t* validity  # NULL if none is null
    Bytes entries
    int entry_bytes
    const Bytes* characters
    int64_t buffer_count
    int64_t first
    int64_t size
    const char* codes  # NULL, or the entry for each id
    int codes_dtype
    const int64_t* known  # NULL, or the ids of all entries
    int64_t* ids
    int64_t count
    Modulus rows
    bint damaged

cdef struct Found:
    # The texts of a chunk that are not null.
    int64_t count
    Bytes texts[TEXT_CHUNK]
    int64_t positions[TEXT_CHUNK]

cdef struct PaddedJob:
    const char* data
    int64_t width  # in bytes
    bint is_unicode
    int64_t* ids
    int64_t count
    Modulus rows
    bint has_surrogate


cdef inline Modulus _modulus(uint64_t rows) noexcept:
    return Modulus(rows, UINT64_MAX // rows)


cdef inline int64_t _id_for(uint64_t value, Modulus rows) noexcept nogil:
    """A product with the reciprocal is several times faster than a division, and its quotient is at most 1 too low."""
    cdef uint64_t mixed = row_key(0x9e3779b97f4a7c15ULL, value)
    cdef uint64_t left = mixed - <uint64_t>(<uint128>mixed * rows.reciprocal >> 64) * rows.divisor
    return min(left, left - rows.divisor)


cdef inline uint64_t _fnv1a(const uint8_t* text, int64_t size, uint64_t state) noexcept nogil:
    cdef int64_t position
    for position in range(size):
        state = (state ^ text[position]) * FNV_PRIME
    return state


cdef int64_t _id_of_object(object value, Modulus rows, object whole_number) except? -1:
    cdef Py_ssize_t size
    cdef const char* text
    if isinstance(value, str):
        text = PyUnicode_AsUTF8AndSize(value, &size)
        return _id_for(_fnv1a(<const uint8_t*>text, size, FNV_START), rows)
    if isinstance(value, bytes):
        return _id_for(_fnv1a(value, len(value), FNV_START), rows)
    if value is None or type(value) is float and <double>value != <double>value:
        return -1
    if type(value) is not int and (value := whole_number(value)) is None:
        return -1
    if not -(1 << 63) <= value < 1 << 64:
        raise ValueError(f"{value} does not fit in 64 bits; hash it as a string")
    return _id_for(<uint64_t><int64_t>value if value < 0 else <uint64_t>value, rows)


def hash_objects(list values, uint64_t rows, whole_number):
    """`whole_number` gives the int, or None, for an object of any less usual type."""
    cdef int64_t* out
    cdef int64_t position
    cdef Modulus modulus = _modulus(rows)
    ids = new_vector(len(values), INT64, &out)
    for position in range(len(values)):
        out[position] = _id_of_object(values[position], modulus, whole_number)
    return ids


cdef void _hash_chunk(void* given, int64_t chunk, int worker) noexcept nogil:
    cdef Job job = (<Job*>given)[0]
    cdef int64_t position
    for position in range(chunk * CHUNK, min((chunk + 1) * CHUNK, job.count)):
        job.ids[position] = _id_for(job.values[position], job.rows)


def hash_integers(values, uint64_t rows):
    cdef Job job = Job(<const uint64_t*>data_of(values), NULL, values.size, _modulus(rows))
    cdef int team = team_size(job.count, 2 * CHUNK)
    ids = new_vector(job.count, INT64, &job.ids)
    with nogil:
        for_each_static(_hash_chunk, &job, ceil_div(job.count, CHUNK), team)
    return ids


cdef inline bint _locate(const TextJob* job, int entry_bytes, int64_t entry, Bytes* text) noexcept nogil:
    """Finds an entry's text, unless that would not be inside its buffer."""
    cdef const uint8_t* at = job.entries.data + entry * entry_bytes
    cdef const Bytes* buffer = job.characters
    cdef int32_t narrow[4]
    cdef int64_t ends[2]
    if entry_bytes == 4:
        memcpy(narrow, at, 8)
        ends[0], ends[1] = narrow[0], narrow[1]
    elif entry_bytes == 8:
        memcpy(ends, at, 16)
    else:
        memcpy(narrow, at, VIEW_BYTES)
        if <uint32_t>narrow[0] <= MOST_BYTES_IN_VIEW:
            text[0] = Bytes(at + 4, narrow[0])
            return True
        if not 0 <= narrow[2] < job.buffer_count:
            return False
        buffer += narrow[2]
        ends[0], ends[1] = narrow[3], <int64_t>narrow[3] + narrow[0]
    if not <uint64_t>ends[0] <= <uint64_t>ends[1] <= <uint64_t>buffer.size:
        return False
    text[0] = Bytes(buffer.data + ends[0], ends[1] - ends[0])
    return True


cdef inline bint _find_texts(const TextJob* job, int entry_bytes, int64_t begin, int64_t end,
                             Found* found) noexcept nogil:
    """Gives nulls their ids. False if the column is damaged."""
    cdef int64_t position, entry, count = 0
    if not job.codes and not job.validity:
        for position in range(begin, end):
            found.positions[position - begin] = position
            if not _locate(job, entry_bytes, job.first + position, found.texts + position - begin):
                return False
        found.count = end - begin
        return True
    for position in range(begin, end):
        entry = load_index(job.codes, position, job.codes_dtype) if job.codes else position
        job.ids[position] = -1
        if not -1 <= entry < job.size:
            return False
        if entry < 0 or job.validity and not job.validity[(job.first + entry) >> 3] >> ((job.first + entry) & 7) & 1:
            continue
        if not _locate(job, entry_bytes, job.first + entry, found.texts + count):
            return False
        found.positions[count] = position
        count += 1
    found.count = count
    return True


cdef inline void _order_by_size(const Found* found, uint16_t* order) noexcept nogil:
    """So that the loops over their bytes end together, and where the processor predicts."""
    cdef uint16_t starts[SIZE_CLASSES + 1]
    cdef int64_t number, size, differences = 0
    for number in range(found.count):
        differences |= found.texts[number].size ^ found.texts[0].size
        order[number] = number
    if not differences:
        return
    memset(starts, 0, sizeof(starts))
    for number in range(found.count):
        starts[min(found.texts[number].size, SIZE_CLASSES - 1) + 1] += 1
    for size in range(SIZE_CLASSES):
        starts[size + 1] += starts[size]
    for number in range(found.count):
        size = min(found.texts[number].size, SIZE_CLASSES - 1)
        order[starts[size]] = number
        starts[size] += 1


cdef inline void _hash_four(const TextJob* job, const Found* found, const uint16_t* numbers) noexcept nogil:
    """Side by side as far as the shortest goes, since each byte waits for the product of the one before."""
    cdef Bytes a = found.texts[numbers[0]], b = found.texts[numbers[1]]
    cdef Bytes c = found.texts[numbers[2]], d = found.texts[numbers[3]]
    cdef int64_t position, lane, shortest = min(a.size, b.size, c.size, d.size)
    cdef uint64_t[4] states = [FNV_START, FNV_START, FNV_START, FNV_START]
    for position in range(shortest):
        states[0] = (states[0] ^ a.data[position]) * FNV_PRIME
        states[1] = (states[1] ^ b.data[position]) * FNV_PRIME
        states[2] = (states[2] ^ c.data[position]) * FNV_PRIME
        states[3] = (states[3] ^ d.data[position]) * FNV_PRIME
    if a.size + b.size + c.size + d.size > 4 * shortest:
        for lane in range(4):
            a = found.texts[numbers[lane]]
            states[lane] = _fnv1a(a.data + shortest, a.size - shortest, states[lane])
    for lane in range(4):
        job.ids[found.positions[numbers[lane]]] = _id_for(states[lane], job.rows)


cdef void _hash_text_chunk(void* given, int64_t chunk, int worker) noexcept nogil:
    cdef TextJob job = (<TextJob*>given)[0]
    cdef Found found
    cdef uint16_t order[TEXT_CHUNK]
    cdef int64_t number, begin = chunk * TEXT_CHUNK, end = min(begin + TEXT_CHUNK, job.count)
    cdef Bytes text
    if not (  # a loop for each layout
        _find_texts(&job, 4, begin, end, &found) if job.entry_bytes == 4 else
        _find_texts(&job, 8, begin, end, &found) if job.entry_bytes == 8 else
        _find_texts(&job, VIEW_BYTES, begin, end, &found)
    ):
        (<TextJob*>given).damaged = True
        return
    _order_by_size(&found, order)
    for number in range(0, found.count - 3, 4):
        _hash_four(&job, &found, order + number)
    for number in range(found.count & ~3, found.count):
        text = found.texts[order[number]]
        job.ids[found.positions[order[number]]] = _id_for(_fnv1a(text.data, text.size, FNV_START), job.rows)


cdef void _choose_known_chunk(void* given, int64_t chunk, int worker) noexcept nogil:
    cdef TextJob job = (<TextJob*>given)[0]
    cdef int64_t position, entry
    for position in range(chunk * CHUNK, min((chunk + 1) * CHUNK, job.count)):
        entry = load_index(job.codes, position, job.codes_dtype)
        if -1 <= entry < job.size:
            job.ids[position] = job.known[entry]
        else:
            (<TextJob*>given).damaged = True


cdef Bytes _bytes_of(object buffer) except *:
    """An Arrow buffer, which keeps its memory for as long as it lives."""
    cdef Py_buffer view
    if buffer is None:
        return Bytes(<const uint8_t*>b"", 0)
    PyObject_GetBuffer(buffer, &view, PyBUF_SIMPLE)
    cdef Bytes found = Bytes(<const uint8_t*>view.buf, view.len)
    PyBuffer_Release(&view)
    return found


cdef int _hash_entries(TextJob* job) except -1:
    cdef int team = team_size(job.count, 2 * TEXT_CHUNK)
    with nogil:
        for_each_static(_hash_text_chunk, job, ceil_div(job.count, TEXT_CHUNK), team)
    return 0


cdef int _hash_dictionary_once(TextJob* job) except -1:
    cdef TextJob dictionary = job[0]
    known = new_vector(job.size + 1, INT64, &dictionary.ids)
    dictionary.ids[0] = -1  # for the code -1
    dictionary.ids += 1
    dictionary.codes, dictionary.count = NULL, job.size
    _hash_entries(&dictionary)
    job.known, job.damaged = dictionary.ids, dictionary.damaged
    cdef int team = team_size(job.count, 4 * CHUNK)
    with nogil:
        for_each_static(_choose_known_chunk, job, ceil_div(job.count, CHUNK), team)
    del known
    return 0


def hash_text(int64_t size, int64_t first, int entry_bytes, list buffers, codes, uint64_t rows):
    """The ids of a `Text`; or of the entries that `codes` chooses, which are int32 or int64. Nulls and -1 give -1."""
    cdef View chosen
    cdef int64_t number, buffer_count = len(buffers) - 2
    cdef Block memory = new_block(max(buffer_count, 1) * sizeof(Bytes))
    cdef Bytes* characters = <Bytes*>memory.data
    for number in range(buffer_count):
        characters[number] = _bytes_of(buffers[number + 2])
    cdef Bytes validity = _bytes_of(buffers[0]), entries = _bytes_of(buffers[1])
    cdef TextJob job = TextJob(
        NULL, entries, entry_bytes, characters, buffer_count, first, size, NULL, INT64, NULL, NULL, size,
        _modulus(rows), False,
    )
    if codes is not None:
        codes = contiguous(codes, &chosen)
        job.codes, job.codes_dtype, job.count = chosen.data, chosen.dtype, chosen.size
    cdef int64_t room = entries.size // entry_bytes - (entry_bytes != VIEW_BYTES)
    if validity.size:
        job.validity, room = validity.data, min(room, 8 * validity.size)
    if size and not (0 <= first <= room and size <= room - first):
        raise ValueError("values is damaged: its buffers are too short for its length")
    ids = new_vector(job.count, INT64, &job.ids)
    if job.codes and size < job.count:
        _hash_dictionary_once(&job)
    else:
        _hash_entries(&job)
    if job.damaged:
        raise ValueError("values is damaged: one of its offsets, views or dictionary codes is out of range")
    return ids


cdef inline uint64_t _add_code_point(uint64_t state, uint32_t point) noexcept nogil:
    """As its bytes in UTF-8."""
    if point < 0x80:
        return (state ^ point) * FNV_PRIME
    cdef int later = 1 + (point >= 0x800) + (point >= 0x10000)
    state = (state ^ <uint8_t>(0xff80 >> later | point >> 6 * later)) * FNV_PRIME
    while later:
        later -= 1
        state = (state ^ (0x80 | point >> 6 * later & 0x3f)) * FNV_PRIME
    return state


cdef void _hash_padded_chunk(void* given, int64_t chunk, int worker) noexcept nogil:
    """Zeros at the end are padding, so a text's hash is the state after its last other character."""
    cdef PaddedJob job = (<PaddedJob*>given)[0]
    cdef int64_t position, at
    cdef uint64_t state, kept
    cdef uint32_t point
    cdef const char* text
    for position in range(chunk * TEXT_CHUNK, min((chunk + 1) * TEXT_CHUNK, job.count)):
        text = job.data + position * job.width
        state = kept = FNV_START
        if job.is_unicode:
            for at in range(job.width // 4):
                point = (<const uint32_t*>text)[at]
                if point >= 0xd800 and not 0xe000 <= point <= 0x10ffff:
                    (<PaddedJob*>given).has_surrogate = True
                state = _add_code_point(state, point)
                kept = state if point else kept
        else:
            for at in range(job.width):
                state = (state ^ <uint8_t>text[at]) * FNV_PRIME
                kept = state if text[at] else kept
        job.ids[position] = _id_for(kept, job.rows)


def hash_padded_text(values, uint64_t rows):
    """For an ndarray of NumPy's fixed-width strings or bytes, which is contiguous, aligned and in native order."""
    cdef const char* data = <const char*>data_of(values)
    cdef bint is_unicode = values.dtype.kind == "U"
    cdef PaddedJob job = PaddedJob(data, values.itemsize, is_unicode, NULL, values.size, _modulus(rows), False)
    cdef int team = team_size(job.count, 2 * TEXT_CHUNK)
    ids = new_vector(job.count, INT64, &job.ids)
    with nogil:
        for_each_static(_hash_padded_chunk, &job, ceil_div(job.count, TEXT_CHUNK), team)
    if job.has_surrogate:
        raise ValueError("values has a string with a surrogate, which UTF-8 cannot encode; hash it as bytes")
    return ids
