from hotrow.cpu.kernels.shortlist_types cimport Candidates, Limits, ScoreTile, Shortlist


cdef struct ShortlistKernels:
    # `shortlists` start at the tile's first query.
    void (*offer_tile)(const ScoreTile* tile, Shortlist* shortlists, Limits limits) noexcept nogil
    void (*merge)(Shortlist* shortlist, Candidates others, Limits limits) noexcept nogil
    # Vets all, and puts the best first.
    void (*sort)(Shortlist* shortlist, Limits limits) noexcept nogil
