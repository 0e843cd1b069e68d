"""Each query's best items. The GEMM makes a tile of scores, which is searched while it is in cache.

The packed operand of a product runs along the lanes. So packed items give a tile with a row for each query, which is
the faster to search. Many queries pay for packing plain items on the way, and a very few take them as dot products.
In between, the items are read where they lie, against the packed queries, which gives a column for each.

Threads take blocks of queries. Where queries are few they also divide the items, each with shortlists of its own, which
are then merged. The order of candidates is total, so the result does not depend on how the work was divided.
"""

from libc.math cimport INFINITY
from libc.stdint cimport INT64_MAX, int64_t, uintptr_t

from hotrow.cpu.dense.blocked_product cimport Product, compute, new_product, scratch_bytes, suits_dots
from hotrow.cpu.dense.blocking cimport Range, run_of
from hotrow.cpu.dense.operands cimport check_operand, refuse_shapes
from hotrow.cpu.dense.packed cimport MOST_PLAIN_ROWS, prepare
from hotrow.cpu.dense.tile_runner cimport CPU_LINE, prefetch, word_format
from hotrow.cpu.jagged.offsets cimport Offsets, checked_offsets
from hotrow.cpu.kernels.gemm cimport GemmKernels
from hotrow.cpu.kernels.gemm_types cimport BFLOAT16_WORDS, float_matrix, transposed
from hotrow.cpu.kernels.id_set cimport IdSet, id_set_bytes, new_id_set
from hotrow.cpu.kernels.shortlist_types cimport (
    MOST_COLUMNS, MOST_TILE_ITEMS, SEARCH_GROUP, Candidate, Candidates, Limits, ScoreTile, Shortlist,
)
from hotrow.cpu.kernels.shortlists cimport ShortlistKernels
from hotrow.cpu.retrieval.operands cimport copy_ids, float_rows
cimport hotrow.cpu.runtime.machine as machine
from hotrow.cpu.runtime.arrays cimport empty, view_and_matrix
from hotrow.cpu.runtime.dtypes cimport FLOAT32, INT64
from hotrow.cpu.runtime.pool cimport Block, new_block
from hotrow.cpu.runtime.rounding cimport ceil_div, clamp, round_up, round_up_pow2
from hotrow.cpu.runtime.threads cimport for_each, for_each_static, team_size
from hotrow.cpu.runtime.traffic cimport bypasses_caches
from hotrow.cpu.runtime.views cimport Matrix, View

from hotrow.cpu.dense.packed import pack_weight


cdef enum:
    MOST_TILE_QUERIES = 384
    FEWEST_THREAD_QUERIES = 128  # with fewer, each thread's reading all of the items would show
    FEWEST_SPARE_PLACES = 16  # in a shortlist
    STEPS_PER_THREAD = 400_000
    QUERY_STEPS = 3000  # that its shortlist costs, however few the items
    RUN_BYTES = 4096  # as much as a core can have on its way from memory
    FEWEST_RUN_ITEMS = 8
    BYTES_AHEAD = 4 * RUN_BYTES
    CANDIDATES_PER_THREAD = 500

cdef struct Ranking:
    int64_t queries
    Limits limits  # k is no more than there can be items
    Shortlist* shortlists

cdef struct Stream:
    # Plain items that come from memory.
    const char* data
    int64_t row_bytes
    int64_t run  # of items, or 0 where they need no help

cdef struct Search:
    Ranking ranking
    const Product* product
    bint by_column  # whether the product is items by queries, and not queries by items
    Stream stream
    int64_t items
    const int64_t* ids  # NULL where an item's id is its position
    int64_t blocks  # of queries; one if they are columns
    int64_t portions  # of items
    Shortlist* later_shortlists  # of each portion but the first
    int64_t tile_items
    int64_t tile_bytes
    char* scratch
    int64_t scratch_each

cdef struct Results:
    Ranking ranking
    int64_t places
    float* scores
    int64_t* ids

cdef const GemmKernels* gemm = <const GemmKernels*>machine.load_kernels("gemm")
cdef const ShortlistKernels* kernels = <const ShortlistKernels*>machine.load_kernels("shortlists")


cdef Block _new_shortlists(int64_t count, Limits limits):
    cdef int64_t room = round_up(limits.full + SEARCH_GROUP, 16)
    if <double>count * room > 2.0 ** 56:
        raise MemoryError(f"cannot allocate {count:,} lists of {room:,} items")
    cdef int64_t first = round_up(count * sizeof(Shortlist), 64), i
    cdef Block memory = new_block(first + 12 * count * room)
    cdef float* scores
    for i in range(count):
        scores = <float*>(memory.data + first + 12 * i * room)
        (<Shortlist*>memory.data)[i] = Shortlist(
            Candidate(INT64_MAX, -INFINITY), Candidates(scores, <int64_t*>(scores + room), 0), 0, NULL
        )
    return memory


cdef Stream _stream_of(Matrix items) noexcept:
    """Products that read several short rows side by side confuse the hardware's prefetching."""
    cdef int64_t row_bytes = items.row_stride * items.itemsize
    cdef bint is_dense = items.col_stride == 1 and 0 < items.row_stride <= 2 * items.cols
    if not (is_dense and row_bytes * FEWEST_RUN_ITEMS <= RUN_BYTES and bypasses_caches(items.rows * row_bytes)):
        return Stream(NULL, 0, 0)
    return Stream(items.data, row_bytes, round_up_pow2(<int64_t>RUN_BYTES // row_bytes + 1) // 2)


cdef void _score_in_runs(const Search* search, const Product* product, Range queries, Range items,
                         char* scratch) noexcept nogil:
    """Before each run of items, it asks for a later one."""
    cdef Stream stream = search.stream
    cdef Range run = Range(items.start, items.start)
    cdef int64_t at
    while run.stop < items.stop:
        run = Range(run.stop, min(run.stop + stream.run, items.stop))
        at = run.start * stream.row_bytes + BYTES_AHEAD
        while at < min(run.stop * stream.row_bytes + BYTES_AHEAD, search.items * stream.row_bytes):
            prefetch(stream.data + at, 0, 2)
            at += CPU_LINE
        compute(product, run if search.by_column else queries, queries if search.by_column else run,
                Range(0, product.b.rows), scratch)


cdef void _search_portion(void* context, int64_t task, int worker) noexcept nogil:
    cdef const Search* search = <Search*>context
    cdef int64_t portion = task % search.portions
    cdef Range queries = run_of(search.ranking.queries, 1, search.blocks, task // search.portions)
    cdef Range whole = run_of(search.items, gemm.tile_cols, search.portions, portion)
    cdef Range items = Range(whole.start, whole.start), rows, cols
    cdef Shortlist* shortlists = search.ranking.shortlists
    if portion:
        shortlists = search.later_shortlists + (portion - 1) * search.ranking.queries
    cdef char* memory = search.scratch + worker * search.scratch_each
    cdef ScoreTile tile = ScoreTile(<float*>memory, search.by_column, 0, queries.stop - queries.start, 0, NULL)
    cdef int64_t positions[MOST_TILE_ITEMS]
    cdef int64_t i
    cdef Product product = search.product[0]
    while items.stop < whole.stop:
        items = Range(items.stop, min(items.stop + search.tile_items, whole.stop))
        rows, cols = (items if search.by_column else queries), (queries if search.by_column else items)
        tile.items, tile.ids = items.stop - items.start, search.ids + items.start if search.ids else &positions[0]
        for i in range(0 if search.ids else tile.items):
            positions[i] = items.start + i
        tile.stride = round_up(cols.stop - cols.start, gemm.lanes if search.by_column else SEARCH_GROUP)
        # Of the whole product only this part exists, so its origin is wherever puts the part in the tile.
        product.out.data = <char*>(<uintptr_t>memory - 4 * (rows.start * tile.stride + cols.start))
        product.out.row_stride = tile.stride
        if search.stream.run:
            _score_in_runs(search, &product, queries, items, memory + search.tile_bytes)
        else:
            compute(&product, rows, cols, Range(0, product.b.rows), memory + search.tile_bytes)
        kernels.offer_tile(&tile, shortlists + queries.start, search.ranking.limits)


cdef void _plan(Search* search, int team) noexcept:
    cdef int64_t queries = search.ranking.queries
    cdef int64_t groups = clamp(queries // FEWEST_THREAD_QUERIES, 1, team)
    search.blocks, search.portions = round_up(ceil_div(queries, MOST_TILE_QUERIES), groups), team // groups
    cdef int64_t most = round_up(run_of(queries, 1, search.blocks, 0).stop, gemm.lanes)
    cdef int64_t fitting = machine.l2_bytes // (3 * 4 * most)
    search.tile_items = clamp(fitting - fitting % SEARCH_GROUP, 2 * SEARCH_GROUP, MOST_TILE_ITEMS)
    search.tile_bytes = 4 * (most * search.tile_items + SEARCH_GROUP)
    search.scratch_each = round_up(search.tile_bytes + scratch_bytes(search.product), 4096)


cdef void _merge_portions(void* context, int64_t query, int _worker) noexcept nogil:
    cdef const Search* search = <Search*>context
    cdef Ranking ranking = search.ranking
    cdef int64_t portion
    for portion in range(search.portions - 1):
        kernels.merge(
            ranking.shortlists + query, search.later_shortlists[portion * ranking.queries + query].kept, ranking.limits
        )


cdef void _write_best(void* context, int64_t query, int _worker) noexcept nogil:
    cdef const Results* results = <Results*>context
    cdef Shortlist* shortlist = results.ranking.shortlists + query
    cdef int64_t place
    kernels.sort(shortlist, results.ranking.limits)
    cdef Candidates best = shortlist.kept
    for place in range(results.places):
        results.scores[query * results.places + place] = best.scores[place] if place < best.count else -INFINITY
        results.ids[query * results.places + place] = best.ids[place] if place < best.count else -1


cdef class BestItems:
    """The best k items for each of `queries`, over the chunks of items that are added. One thread uses it at a time.

    Ids are below `id_limit`, and no id comes twice. An item's score has the same bits in a chunk of any size.
    """

    cdef Ranking ranking
    cdef Matrix queries
    cdef int64_t places
    cdef object given_queries
    cdef Block shortlists, excluded_ids, excluded

    def __cinit__(self, queries, int64_t k, exclude_ids=None, exclude_offsets=None, int64_t id_limit=INT64_MAX):
        if k < 0:
            raise ValueError(f"k must not be negative, but is {k}")
        self.given_queries = float_rows(queries, 2, &self.queries)
        self.places = k
        k = clamp(id_limit, 0, min(k, 1LL << 60))
        cdef Limits limits = Limits(k, k + max(k, <int64_t>FEWEST_SPARE_PLACES))
        self.shortlists = _new_shortlists(self.queries.rows, limits)
        self.ranking = Ranking(self.queries.rows, limits, <Shortlist*>self.shortlists.data)
        if exclude_ids is not None or exclude_offsets is not None:
            self._exclude(exclude_ids, exclude_offsets, id_limit)

    cdef int _exclude(self, ids, offsets, int64_t id_limit) except -1:
        cdef View copied
        self.excluded_ids = copy_ids("exclude", ids, 1, id_limit, -1, &copied)
        cdef Offsets bags = checked_offsets(offsets, copied.size, "exclude's offsets")
        cdef int64_t query, count, size = 0
        if bags.count != self.queries.rows:
            raise ValueError(f"exclude must have a bag for each of the {self.queries.rows} queries, not {bags.count}")
        for query in range(bags.count):
            size += id_set_bytes(bags.starts[query + 1] - bags.starts[query])
        self.excluded = new_block(bags.count * sizeof(IdSet) + size)
        cdef IdSet* sets = <IdSet*>self.excluded.data
        cdef char* memory = <char*>(sets + bags.count)
        for query in range(bags.count):
            count = bags.starts[query + 1] - bags.starts[query]
            sets[query] = new_id_set(<int64_t*>copied.data + bags.starts[query], count, memory)
            self.ranking.shortlists[query].excluded = sets + query if count else NULL
            memory += id_set_bytes(count)
        return 0

    cdef int _search(self, const Product* product, bint by_column, Stream stream, int64_t items,
                     const int64_t* ids) except -1:
        cdef int64_t queries = self.queries.rows, i
        if not (queries and items and self.ranking.limits.k):
            return 0
        cdef Search search
        search.ranking, search.product, search.items, search.ids = self.ranking, product, items, ids
        # Even one query costs as much as a few, because the items have to be fetched.
        cdef double steps = (queries + 4.0) * items * (self.queries.cols + 8) + <double>queries * <int>QUERY_STEPS
        cdef int team = team_size(steps, STEPS_PER_THREAD)
        search.by_column, search.stream = by_column, stream
        _plan(&search, team)
        cdef Block scratch = new_block(team * search.scratch_each)
        cdef Block later = _new_shortlists((search.portions - 1) * queries, self.ranking.limits)
        search.scratch, search.later_shortlists = scratch.data, <Shortlist*>later.data
        for i in range((search.portions - 1) * queries):
            search.later_shortlists[i].floor = self.ranking.shortlists[i % queries].floor
            search.later_shortlists[i].excluded = self.ranking.shortlists[i % queries].excluded
        cdef int merging_team = min(team, team_size(<double>queries * self.ranking.limits.k, CANDIDATES_PER_THREAD))
        with nogil:
            for_each(_search_portion, &search, search.blocks * search.portions, team)
            if search.portions > 1:
                for_each_static(_merge_portions, &search, queries, merging_team)
        return 0

    def add(self, items, ids=None):
        """Offers `items` [n, D] under `ids` [n], by default their positions. An id of -1 is passed over."""
        cdef View whole, copied
        cdef Matrix rows
        items = view_and_matrix(items, &whole, &rows)
        check_operand(&whole, 2, 2)
        if rows.cols != self.queries.cols:
            refuse_shapes(self.given_queries, items)
        copied.data = NULL
        if ids is not None:
            _held = copy_ids("ids", ids, 1, INT64_MAX, -1, &copied)
            if copied.size != rows.rows:
                refuse_shapes(items, ids)
        cdef Product product
        cdef int64_t count = rows.rows, queries = self.queries.rows
        cdef bint by_column = MOST_PLAIN_ROWS < queries <= MOST_COLUMNS and not suits_dots(queries, rows.cols)
        cdef Stream stream = _stream_of(rows)
        if by_column:
            paired = word_format(gemm, rows.dtype) == word_format(gemm, self.queries.dtype) == BFLOAT16_WORDS
            dtype = "bfloat16" if paired else "float32"
            _packed = prepare(&product, rows, pack_weight(self.given_queries, dtype), dtype,
                              float_matrix(NULL, count, queries, 0))
        else:
            rows.rows = MOST_TILE_ITEMS  # the bits follow the planned shape, which so must not follow the chunk
            product = new_product(self.queries, transposed(rows), float_matrix(NULL, queries, rows.rows, 0))
        self._search(&product, by_column, stream if by_column or product.by_rows else Stream(NULL, 0, 0), count,
                     <int64_t*>copied.data)

    def add_packed(self, packed, int64_t count, str dtype):
        """Offers `count` items that `pack_weight` packed, under their positions."""
        cdef Product product
        _held = prepare(&product, self.queries, packed, dtype, float_matrix(NULL, self.queries.rows, count, 0))
        self._search(&product, False, Stream(NULL, 0, 0), count, NULL)

    def results(self):
        """The scores and ids so far, as `top_k` gives them."""
        cdef Results results = Results(self.ranking, self.places, NULL, NULL)
        cdef int64_t[2] shape = [self.queries.rows, self.places]
        scores = empty(self.given_queries, 2, shape, FLOAT32, <char**>&results.scores)
        ids = empty(self.given_queries, 2, shape, INT64, <char**>&results.ids)
        cdef int team = team_size(<double>shape[0] * shape[1], CANDIDATES_PER_THREAD)
        with nogil:
            for_each_static(_write_best, &results, shape[0], team)
        return scores, ids


def top_k(queries, items, k, exclude_ids, exclude_offsets):
    best = BestItems(queries, k, exclude_ids, exclude_offsets, len(items))
    best.add(items)
    return best.results()


def packed_top_k(queries, packed, count, dtype, k, exclude_ids, exclude_offsets):
    best = BestItems(queries, k, exclude_ids, exclude_offsets, count)
    best.add_packed(packed, count, dtype)
    return best.results()
