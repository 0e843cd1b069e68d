"""Each query's best items. The GEMM makes a tile of scores, which is searched while it is in cache.

The packed operand of a product runs along the lanes. So packed items give a tile with a row for each query. Plain items
are read where they lie, against the packed queries, which gives a column for each; unless the queries are very few.

Threads take blocks of queries. Where queries are few they also divide the items, each with shortlists of its own, which
are then merged. The order of candidates is total, so the result does not depend on how the work was divided.
"""

from libc.math cimport INFINITY, NAN
from libc.stdint cimport INT64_MAX, int64_t, uint32_t, uint64_t, uintptr_t

from hotrow.cpu.dense.blocked_product cimport Product, compute, new_product, scratch_bytes, suits_dots
from hotrow.cpu.dense.blocking cimport Range, run_of
from hotrow.cpu.dense.operands cimport check_operand, refuse_shapes
from hotrow.cpu.dense.packed cimport MOST_PLAIN_ROWS, prepare
from hotrow.cpu.dense.tile_runner cimport word_format
from hotrow.cpu.jagged.offsets cimport Offsets, checked_offsets
from hotrow.cpu.kernels.gemm cimport GemmKernels
from hotrow.cpu.kernels.gemm_types cimport BFLOAT16_WORDS, float_matrix, transposed
from hotrow.cpu.kernels.retrieval cimport SEARCH_GROUP, RetrievalKernels
from hotrow.cpu.retrieval.id_set cimport IdSet, contains, new_id_set, slots_for
from hotrow.cpu.retrieval.operands cimport copy_ids, float_rows
from hotrow.cpu.retrieval.shortlist cimport (
    Candidate, Shortlist, append, beats, lowest_floor, shortlist_room, sort, trim,
)
cimport hotrow.cpu.runtime.machine as machine
from hotrow.cpu.runtime.arrays cimport empty, view_and_matrix
from hotrow.cpu.runtime.dtypes cimport FLOAT32, INT64
from hotrow.cpu.runtime.pool cimport Block, new_block
from hotrow.cpu.runtime.rounding cimport ceil_div, clamp, round_up
from hotrow.cpu.runtime.threads cimport for_each, for_each_static, team_size
from hotrow.cpu.runtime.views cimport Matrix, View

from hotrow.cpu.dense.packed import pack_weight


cdef extern from * nogil:
    int lowest_bit "__builtin_ctzll"(uint64_t bits)


cdef enum:
    MOST_TILE_QUERIES = 384
    MOST_TILE_ITEMS = 2048
    FEWEST_THREAD_QUERIES = 128  # with fewer, each thread's reading all of the items would show
    ROW_PADDING = 16  # keeps a tile's rows out of each other's sets in the CPU's cache
    STEPS_PER_THREAD = 400_000
    CANDIDATES_PER_THREAD = 500

cdef struct Ranking:
    int64_t queries
    int64_t k  # no more than there can be items
    Shortlist* shortlists
    IdSet* excluded  # or NULL

cdef struct Search:
    Ranking ranking
    const Product* product
    bint by_column  # whether the product is items by queries, and not queries by items
    int64_t items
    const int64_t* ids  # NULL where an item's id is its position
    int64_t blocks  # of queries
    int64_t portions  # of items
    Shortlist* later_shortlists  # of each portion but the first
    int64_t tile_items
    int64_t tile_stride
    int64_t tile_bytes
    char* scratch
    int64_t scratch_each

cdef struct Results:
    Ranking ranking
    int64_t places
    float* scores
    int64_t* ids

cdef const GemmKernels* gemm = <const GemmKernels*>machine.load_kernels("gemm")
cdef const RetrievalKernels* kernels = <const RetrievalKernels*>machine.load_kernels("retrieval")


cdef Block _new_shortlists(int64_t count, int64_t k):
    cdef int64_t room = shortlist_room(k), i
    if <double>count * room > 2.0 ** 56:
        raise MemoryError(f"cannot allocate {count:,} lists of {k:,} items")
    cdef Block memory = new_block(count * (sizeof(Shortlist) + room * sizeof(Candidate)))
    cdef Shortlist* shortlists = <Shortlist*>memory.data
    for i in range(count):
        shortlists[i] = Shortlist(lowest_floor(), 0, <Candidate*>(shortlists + count) + i * room)
    return memory


cdef inline int64_t _take_hit(uint64_t* bits) noexcept nogil:
    cdef int64_t position = lowest_bit(bits[0])
    bits[0] &= bits[0] - 1
    return position


cdef inline bint _offer(const Search* search, Shortlist* shortlists, int64_t query, int64_t item,
                        float score) noexcept nogil:
    """Returns whether the query's floor may have risen."""
    cdef Candidate candidate = Candidate(search.ids[item] if search.ids else item, score)
    if not beats(candidate, shortlists[query].floor) or candidate.id < 0:
        return False
    if search.ranking.excluded and contains(search.ranking.excluded[query], candidate.id):
        return False
    return append(shortlists + query, candidate, search.ranking.k)


cdef void _search_by_row(const Search* search, Shortlist* shortlists, Range queries, Range items,
                         const float* scores) noexcept nogil:
    """A tile with a row for each query."""
    cdef int64_t count = items.stop - items.start, query, group, col
    cdef uint64_t bits
    for query in range(queries.start, queries.stop):
        group = kernels.find_group(scores, 0, count, shortlists[query].floor.score, &bits)
        while group < count:
            while bits:
                col = group + _take_hit(&bits)
                if col < count:
                    _offer(search, shortlists, query, items.start + col, scores[col])
            group = kernels.find_group(scores, group + SEARCH_GROUP, count, shortlists[query].floor.score, &bits)
        scores += search.tile_stride


cdef void _search_by_column(const Search* search, Shortlist* shortlists, Range queries, Range items,
                            const float* scores, float* floors) noexcept nogil:
    """A tile with a column for each query."""
    cdef uint32_t stride = search.tile_stride, position, col
    cdef int64_t count = (items.stop - items.start) * stride
    cdef uint64_t bits
    cdef int64_t group = kernels.find_group_by_column(scores, 0, count, floors, stride, &bits)
    while group < count:
        while bits:
            position = group + _take_hit(&bits)
            col = position % stride
            if position < count:
                if _offer(search, shortlists, queries.start + col, items.start + position // stride, scores[position]):
                    _set_floor(floors, col, stride, shortlists[queries.start + col].floor.score)
        group = kernels.find_group_by_column(scores, group + SEARCH_GROUP, count, floors, stride, &bits)


cdef inline void _set_floor(float* floors, int64_t col, int64_t stride, float floor) noexcept nogil:
    while col < stride + SEARCH_GROUP:
        floors[col] = floor
        col += stride


cdef void _search_portion(void* context, int64_t task, int worker) noexcept nogil:
    cdef const Search* search = <Search*>context
    cdef int64_t portion = task % search.portions, stride = search.tile_stride, query
    cdef Range queries = run_of(search.ranking.queries, gemm.tile_cols, search.blocks, task // search.portions)
    cdef Range whole = run_of(search.items, gemm.tile_cols, search.portions, portion)
    cdef Range items = Range(whole.start, whole.start), rows, cols
    cdef Shortlist* shortlists = search.ranking.shortlists
    if portion:
        shortlists = search.later_shortlists + (portion - 1) * search.ranking.queries
    cdef char* tile = search.scratch + worker * search.scratch_each
    cdef float floors[<int>MOST_TILE_QUERIES + <int>SEARCH_GROUP]
    for query in range(queries.start, queries.start + (stride if search.by_column else 0)):
        # No score reaches NaN, so the unused columns are passed over.
        _set_floor(floors, query - queries.start, stride,
                   shortlists[query].floor.score if query < queries.stop else NAN)
    cdef Product product = search.product[0]
    product.out.row_stride = stride
    while items.stop < whole.stop:
        items = Range(items.stop, min(items.stop + search.tile_items, whole.stop))
        rows, cols = (items if search.by_column else queries), (queries if search.by_column else items)
        # Of the whole product only this part exists, so its origin is wherever puts the part in the tile.
        product.out.data = <char*>(<uintptr_t>tile - 4 * (rows.start * stride + cols.start))
        compute(&product, rows, cols, Range(0, product.b.rows), tile + search.tile_bytes)
        if search.by_column:
            _search_by_column(search, shortlists, queries, items, <float*>tile, floors)
        else:
            _search_by_row(search, shortlists, queries, items, <float*>tile)


cdef void _plan(Search* search, int team) noexcept:
    cdef int64_t queries = search.ranking.queries
    cdef int64_t groups = clamp(queries // FEWEST_THREAD_QUERIES, 1, team)
    search.blocks, search.portions = round_up(ceil_div(queries, MOST_TILE_QUERIES), groups), team // groups
    cdef int64_t most = round_up(run_of(queries, gemm.tile_cols, search.blocks, 0).stop, gemm.lanes)
    cdef int64_t fitting = machine.l2_bytes // (3 * 4 * most)
    search.tile_items = clamp(fitting - fitting % SEARCH_GROUP, 2 * SEARCH_GROUP, MOST_TILE_ITEMS)
    search.tile_stride = most if search.by_column else search.tile_items + ROW_PADDING
    search.tile_bytes = 4 * most * (search.tile_items + ROW_PADDING)
    search.scratch_each = round_up(search.tile_bytes + scratch_bytes(search.product), 4096)


cdef void _merge_portions(void* context, int64_t query, int _worker) noexcept nogil:
    cdef const Search* search = <Search*>context
    cdef Shortlist* merged = search.ranking.shortlists + query
    cdef const Shortlist* later
    cdef int64_t portion, i
    for portion in range(search.portions - 1):
        later = search.later_shortlists + portion * search.ranking.queries + query
        for i in range(later.count):
            if beats(later.candidates[i], merged.floor):
                append(merged, later.candidates[i], search.ranking.k)


cdef void _write_best(void* context, int64_t query, int _worker) noexcept nogil:
    cdef const Results* results = <Results*>context
    cdef Shortlist* shortlist = results.ranking.shortlists + query
    cdef Candidate best
    cdef int64_t place
    if shortlist.count:
        trim(shortlist, results.ranking.k)
        sort(shortlist.candidates, shortlist.count)
    for place in range(results.places):
        best = shortlist.candidates[place] if place < shortlist.count else Candidate(-1, -INFINITY)
        results.scores[query * results.places + place] = best.score
        results.ids[query * results.places + place] = best.id


cdef class BestItems:
    """The best k items for each of `queries`, over the chunks of items that are added. One thread uses it at a time.

    Ids are below `id_limit`, and no id comes twice. An item's score has the same bits in a chunk of any size.
    """

    cdef Ranking ranking
    cdef Matrix queries
    cdef int64_t places
    cdef object given_queries
    cdef Block shortlists, excluded

    def __cinit__(self, queries, int64_t k, exclude_ids=None, exclude_offsets=None, int64_t id_limit=INT64_MAX):
        if k < 0:
            raise ValueError(f"k must not be negative, but is {k}")
        self.given_queries = float_rows(queries, 2, &self.queries)
        self.places = k
        self.ranking = Ranking(self.queries.rows, clamp(id_limit, 0, min(k, 1LL << 60)), NULL, NULL)
        if exclude_ids is not None or exclude_offsets is not None:
            self._exclude(exclude_ids, exclude_offsets, id_limit)
        self.shortlists = _new_shortlists(self.queries.rows, self.ranking.k)
        self.ranking.shortlists = <Shortlist*>self.shortlists.data

    cdef int _exclude(self, ids, offsets, int64_t id_limit) except -1:
        cdef View copied
        _held = copy_ids("exclude", ids, 1, id_limit, -1, &copied)
        cdef Offsets bags = checked_offsets(offsets, copied.size, "exclude's offsets")
        cdef int64_t query, count = 0
        if bags.count != self.queries.rows:
            raise ValueError(f"exclude must have a bag for each of the {self.queries.rows} queries, not {bags.count}")
        for query in range(bags.count):
            count += slots_for(bags.starts[query + 1] - bags.starts[query])
        self.excluded = new_block(bags.count * sizeof(IdSet) + 8 * count)
        self.ranking.excluded = <IdSet*>self.excluded.data
        cdef int64_t* slots = <int64_t*>(self.ranking.excluded + bags.count)
        for query in range(bags.count):
            count = bags.starts[query + 1] - bags.starts[query]
            self.ranking.excluded[query] = new_id_set(<int64_t*>copied.data + bags.starts[query], count, slots)
            slots += slots_for(count)
        return 0

    cdef int _search(self, const Product* product, bint by_column, int64_t items, const int64_t* ids) except -1:
        cdef int64_t queries = self.queries.rows, i
        if not (queries and items and self.ranking.k):
            return 0
        cdef Search search
        search.ranking, search.product, search.items, search.ids = self.ranking, product, items, ids
        # Even one query costs as much as a few, because the items have to be fetched.
        cdef int team = team_size((queries + 4.0) * items * (self.queries.cols + 8), STEPS_PER_THREAD)
        search.by_column = by_column
        _plan(&search, team)
        cdef Block scratch = new_block(team * search.scratch_each)
        cdef Block later = _new_shortlists((search.portions - 1) * queries, self.ranking.k)
        search.scratch, search.later_shortlists = scratch.data, <Shortlist*>later.data
        for i in range((search.portions - 1) * queries):
            search.later_shortlists[i].floor = self.ranking.shortlists[i % queries].floor
        cdef int merging_team = min(team, team_size(<double>queries * self.ranking.k, CANDIDATES_PER_THREAD))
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
        cdef bint by_column = self.queries.rows > MOST_PLAIN_ROWS and not suits_dots(self.queries.rows, rows.cols)
        cdef int64_t count = rows.rows
        if by_column:
            paired = word_format(gemm, rows.dtype) == word_format(gemm, self.queries.dtype) == BFLOAT16_WORDS
            dtype = "bfloat16" if paired else "float32"
            _packed = prepare(&product, rows, pack_weight(self.given_queries, dtype), dtype,
                              float_matrix(NULL, count, self.queries.rows, 0))
        else:
            rows.rows = MOST_TILE_ITEMS  # the bits follow the planned shape, which so must not follow the chunk
            product = new_product(self.queries, transposed(rows), float_matrix(NULL, self.queries.rows, rows.rows, 0))
        self._search(&product, by_column, count, <int64_t*>copied.data)

    def add_packed(self, packed, int64_t count, str dtype):
        """Offers `count` items that `pack_weight` packed, under their positions."""
        cdef Product product
        _held = prepare(&product, self.queries, packed, dtype, float_matrix(NULL, self.queries.rows, count, 0))
        self._search(&product, False, count, NULL)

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
