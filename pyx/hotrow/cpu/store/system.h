/* The instructions and system calls of the store that differ between platforms. */
#ifndef HOTROW_STORE_SYSTEM_H
#define HOTROW_STORE_SYSTEM_H

#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdint.h>
#include <sys/mman.h>
#include <sys/uio.h>
#include <unistd.h>

#if __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
#error "the storage format is little-endian"
#endif

#define atomic_add(counter, amount) __atomic_add_fetch(counter, amount, __ATOMIC_ACQ_REL)
#define atomic_load(counter) __atomic_load_n(counter, __ATOMIC_ACQUIRE)
#define atomic_store(counter, value) __atomic_store_n(counter, value, __ATOMIC_RELEASE)

/* Without the empty statement, gcc finds that a function which only prefetches does nothing, and drops its calls. */
static inline void prefetch(const void *address) { __builtin_prefetch(address); __asm__ volatile(""); }

/* For a lock that is held for microseconds, which is less than it takes to fall asleep and be woken. */
static inline void lock_briefly(pthread_rwlock_t *lock, int exclusive) {
    for (int tries = 0; tries < 200; tries++) {
        if ((exclusive ? pthread_rwlock_trywrlock(lock) : pthread_rwlock_tryrdlock(lock)) == 0) return;
        for (int i = 0; i < 1000; i++) __asm__ volatile("");
    }
    exclusive ? pthread_rwlock_wrlock(lock) : pthread_rwlock_rdlock(lock);
}

static inline int bit_length(uint64_t x) { return x ? 64 - __builtin_clzll(x) : 0; }

/* A bit for each of 64 aligned bytes, set where it equals `byte`. */
#if defined(__SSE2__)
#include <emmintrin.h>
static inline uint64_t equal_bytes(const char *bytes, uint8_t byte) {
    uint64_t found = 0;
    for (int i = 0; i < 4; i++) {
        const __m128i equal = _mm_cmpeq_epi8(((const __m128i *)bytes)[i], _mm_set1_epi8((char)byte));
        found |= (uint64_t)_mm_movemask_epi8(equal) << 16 * i;
    }
    return found;
}
#else
static inline uint64_t equal_bytes(const char *bytes, uint8_t byte) {
    const uint64_t ones = 0x0101010101010101u, low_bits = 0x7f * ones;
    uint64_t found = 0;
    for (int i = 0; i < 8; i++) {
        const uint64_t differing = ((const uint64_t *)bytes)[i] ^ byte * ones;
        const uint64_t equal = ~(((differing & low_bits) + low_bits) | differing | low_bits);
        found |= (equal >> 7) * 0x0102040810204080u >> 56 << 8 * i;
    }
    return found;
}
#endif

/* One step of CRC32C. Assembly needs no compiler flag, which would let the instruction into other code. */
#if defined(__x86_64__)
#define has_crc_instruction() __builtin_cpu_supports("sse4.2")
static inline uint64_t crc_word(uint64_t crc, uint64_t word) { __asm__("crc32q %1, %0" : "+r"(crc) : "rm"(word)); return crc; }
static inline uint32_t crc_byte(uint32_t crc, uint8_t byte) { __asm__("crc32b %1, %0" : "+r"(crc) : "rm"(byte)); return crc; }
#elif defined(__aarch64__)
#ifdef __linux__
#include <sys/auxv.h>
#define has_crc_instruction() ((getauxval(AT_HWCAP) & HWCAP_CRC32) != 0)
#else
#define has_crc_instruction() 1
#endif
static inline uint64_t crc_word(uint64_t crc, uint64_t word) { __asm__(".arch_extension crc\ncrc32cx %w0, %w0, %1" : "+r"(crc) : "r"(word)); return crc; }
static inline uint32_t crc_byte(uint32_t crc, uint8_t byte) { __asm__(".arch_extension crc\ncrc32cb %w0, %w0, %w1" : "+r"(crc) : "r"(byte)); return crc; }
#else
#define has_crc_instruction() 0
#define crc_word(crc, word) (crc)
#define crc_byte(crc, byte) (crc)
#endif

/* Whether a file's reads and writes go around the page cache. Returns -1 where they cannot. */
static inline int set_direct(int fd, int direct) {
#if defined(O_DIRECT)
    return fcntl(fd, F_SETFL, direct ? O_DIRECT : 0);
#elif defined(F_NOCACHE)
    return fcntl(fd, F_NOCACHE, direct);
#else
    return -1;
#endif
}

#ifdef __linux__
#include <linux/aio_abi.h>
#include <linux/magic.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <sys/vfs.h>

typedef struct iocb AioRequest;
typedef struct io_event AioEvent;

static inline void aio_prepare(AioRequest *request, int fd, char *buffer, int64_t size, int64_t offset, uint64_t tag) {
    *request = (AioRequest){.aio_data = tag, .aio_lio_opcode = IOCB_CMD_PREAD, .aio_fildes = fd,
                            .aio_buf = (uintptr_t)buffer, .aio_nbytes = size, .aio_offset = offset};
}
#define aio_setup(depth, context) syscall(SYS_io_setup, (long)(depth), context)
#define aio_submit(context, count, requests) syscall(SYS_io_submit, context, (long)(count), requests)
#define aio_wait(context, least, most, events) syscall(SYS_io_getevents, context, (long)(least), (long)(most), events, NULL)
#define aio_destroy(context) syscall(SYS_io_destroy, context)
#define keep_from_children(memory, size) madvise(memory, size, MADV_DONTFORK)
#define expect_random_reads(fd) posix_fadvise(fd, 0, 0, POSIX_FADV_RANDOM)
#define drop_pages(fd, offset, size) posix_fadvise(fd, offset, size, POSIX_FADV_DONTNEED)

static inline void expect_whole_reads(void *memory, int64_t size) {
    madvise(memory, size, MADV_SEQUENTIAL);
    madvise(memory, size, MADV_HUGEPAGE);
}

/* Memory that cannot be read makes this fail, where memcpy would raise a signal. The kernel pins each piece of the
   remote side and merely copies those of the local one, so writing to ourselves is several times faster than reading. */
static inline int copy_pieces(const struct iovec *pieces, int count, char *to, int64_t size) {
    const struct iovec whole = {to, size};
    return process_vm_writev(getpid(), pieces, count, &whole, 1, 0) == size;
}

static inline int is_in_memory(char *page) {
    unsigned char flags;
    return mincore(page, 1, &flags) == 0 && flags & 1;
}

/* How often this thread has waited for the disk to fill a page. */
static inline int64_t major_faults(void) {
    struct rusage usage;
    return getrusage(RUSAGE_THREAD, &usage) == 0 ? usage.ru_majflt : 0;
}

/* What the file system wants the offsets, sizes and addresses of direct I/O to be multiples of: 0 if it has none for
   this file, and -1 if it does not say. The fields are numbered, since only recent headers name them. */
static inline int64_t direct_alignment(int fd) {
    enum { DIOALIGN = 0x2000, MASK = 0, MEMORY_ALIGN = 38, OFFSET_ALIGN = 39 };
    uint32_t fields[64] __attribute__((aligned(8)));
    struct statfs system;
    if (syscall(SYS_statx, fd, "", AT_EMPTY_PATH, DIOALIGN, fields) == 0 && fields[MASK] & DIOALIGN)
        return fields[MEMORY_ALIGN] > fields[OFFSET_ALIGN] ? fields[MEMORY_ALIGN] : fields[OFFSET_ALIGN];
    /* btrfs neither says nor refuses: it quietly buffers whatever is not aligned to its blocks. */
    return fstatfs(fd, &system) == 0 && (uint32_t)system.f_type == BTRFS_SUPER_MAGIC ? system.f_bsize : -1;
}
#else
typedef struct { char unused; } AioRequest;
typedef struct { uint64_t data; int64_t res; } AioEvent;

#define aio_prepare(request, fd, buffer, size, offset, tag) ((void)0)
#define aio_setup(depth, context) (-1)
#define aio_submit(context, count, requests) (-1)
#define aio_wait(context, least, most, events) (-1)
#define aio_destroy(context) ((void)0)
#define keep_from_children(memory, size) ((void)0)
#define expect_random_reads(fd) ((void)0)
#define drop_pages(fd, offset, size) ((void)0)
#define expect_whole_reads(memory, size) ((void)0)
#define copy_pieces(pieces, count, to, size) 0
#define is_in_memory(page) 0
#define major_faults() 0
#define direct_alignment(fd) (-1)
#endif

#endif
