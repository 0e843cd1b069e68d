"""CRC32C, by the processor's instruction where it has one and from tables elsewhere, and the records that carry it."""

from libc.stdint cimport int64_t, uint8_t, uint32_t, uint64_t
from libc.string cimport memcpy, memset

from hotrow.cpu.store.system cimport crc_byte, crc_word, has_crc_instruction
from hotrow.cpu.store.types cimport Row, Table


cdef enum:
    STRIDE = 64

cdef uint32_t ALL_ONES = 0xFFFFFFFFU
cdef bint _has_instruction = has_crc_instruction()
cdef uint32_t _tables[8][256]  # [k][b]: the remainder of byte b followed by k zero bytes
cdef uint32_t _skips[4][256]  # [k][b]: what STRIDE zero bytes make of a remainder that has only byte k, which is b


cdef void _fill_tables() noexcept:
    cdef uint32_t crc
    cdef int byte, zeros, _bit
    for byte in range(256):
        crc = byte
        for zeros in range(STRIDE):
            for _bit in range(8):
                crc = (crc >> 1) ^ (0x82F63B78U if crc & 1 else 0U)
            if zeros < 8:
                _tables[zeros][byte] = crc
            elif zeros >= STRIDE - 4:
                _skips[STRIDE - 1 - zeros][byte] = crc


_fill_tables()


cdef inline uint32_t _extend(uint64_t crc, const char* data, int64_t size, bint by_instruction) noexcept nogil:
    cdef const char* end = data + size
    cdef uint64_t part, word = 0
    cdef int byte, i
    # The instruction takes three cycles, but can start in each. Strides that begin at zero do not wait for each other.
    while by_instruction and end - data >= STRIDE:
        part = 0
        for i in range(STRIDE // 8):
            memcpy(&word, data + 8 * i, 8)
            part = crc_word(part, word)
        for byte in range(4):
            part ^= _skips[byte][<uint8_t>(crc >> 8 * byte)]
        crc = part
        data += STRIDE
    while end - data >= 8:
        memcpy(&word, data, 8)
        if by_instruction:
            crc = crc_word(crc, word)
        else:
            word ^= crc
            crc = 0
            for byte in range(8):
                crc ^= _tables[7 - byte][<uint8_t>(word >> 8 * byte)]
        data += 8
    while data < end:
        crc = crc_byte(crc, data[0]) if by_instruction else (crc >> 8) ^ _tables[0][<uint8_t>(crc ^ data[0])]
        data += 1
    return crc


cdef uint32_t checksum(const char* data, int64_t size) noexcept nogil:
    return ~_extend(ALL_ONES, data, size, _has_instruction)


cdef inline uint32_t _record_checksum(const Table* table, int64_t id, const char* data, int64_t size) noexcept nogil:
    cdef int64_t key[2]
    key[0] = table.number
    key[1] = id
    return ~_extend(_extend(ALL_ONES, <const char*>key, sizeof(key), _has_instruction), data, size, _has_instruction)


cdef void pack_record(const Row* row, const Table* table, char* record) noexcept nogil:
    cdef int64_t size = table.record_bytes
    memcpy(record, row.data, size)
    cdef uint32_t crc = _record_checksum(table, row.id, record, size)  # of the copy: a cache may be changing the row
    memcpy(record + size, &crc, CHECKSUM_BYTES)


cdef bint unpack_record(const char* record, int64_t size, const Table* table, Row* row) noexcept nogil:
    cdef uint32_t stored = 0
    memcpy(&stored, record + size, CHECKSUM_BYTES)
    if stored != _record_checksum(table, row.id, record, size):
        return False
    memcpy(row.data, record, min(size, table.record_bytes))
    if size < table.record_bytes:
        memset(row.data + size, 0, table.record_bytes - size)
    return True


def crc32c(bytes data not None, bint from_tables=False):
    """The checksum of `data`. `from_tables` computes it as a processor without the instruction would."""
    return <uint32_t>~_extend(ALL_ONES, data, len(data), _has_instruction and not from_tables)
