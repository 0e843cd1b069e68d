"""How much memory is to spare right now, read without the GIL from the files that `memory.memory_gauges` names."""

from libc.stdint cimport INT64_MAX, int64_t
from libc.stdlib cimport strtoll
from libc.string cimport strlen, strstr
from posix.fcntl cimport O_RDONLY, open
from posix.unistd cimport close, read

from hotrow.cpu.store.system cimport O_CLOEXEC


cdef enum:
    TEXT_BYTES = 8192
    NO_LIMIT_BITS = 60  # version 1 of the control groups writes "no limit" as a huge number


cdef inline const char* _next(const char** strings) noexcept nogil:
    cdef const char* string = strings[0]
    strings[0] += strlen(string) + 1
    return string


cdef inline char* _read_text(const char* path, char* text) noexcept nogil:
    """With a line break before it, as each later line has. A file that cannot be read is empty."""
    cdef int fd = open(path, O_RDONLY | O_CLOEXEC)
    cdef int64_t size = read(fd, text + 1, TEXT_BYTES - 2) if fd >= 0 else 0
    if fd >= 0:
        close(fd)
    text[0], text[1 + max(size, 0)] = c'\n', 0
    return text


cdef inline int64_t _number(const char* text, const char* label, int64_t otherwise) noexcept nogil:
    cdef const char* start = strstr(text, label)
    cdef char* end = NULL
    if start == NULL:
        return otherwise
    start += strlen(label)
    cdef int64_t number = strtoll(start, &end, 10)
    return otherwise if end == start else number


cdef inline int64_t spare_bytes(const char* gauges, int64_t own) noexcept nogil:
    """What is free or holds files, but for the pages that are mapped and not among the caller's `own` bytes.

    Those are programs' code, or the rows of another process that does as we do.
    """
    cdef char text[TEXT_BYTES]
    cdef const char* status
    cdef int64_t limit, used
    _read_text(_next(&gauges), text)
    cdef int64_t spare = 1024 * _number(text, "\nMemAvailable:", 0) - max(1024 * _number(text, "\nMapped:", 0) - own, 0)
    while gauges[0]:
        limit = _number(_read_text(_next(&gauges), text), "\n", INT64_MAX)
        usage, status = _next(&gauges), _next(&gauges)
        active, inactive, mapped = _next(&gauges), _next(&gauges), _next(&gauges)
        if limit >> NO_LIMIT_BITS == 0:
            used = _number(_read_text(usage, text), "\n", 0)
            _read_text(status, text)
            used += max(_number(text, mapped, 0) - own, 0) - _number(text, active, 0) - _number(text, inactive, 0)
            spare = min(spare, limit - used)
    return max(spare, 0)
