#include "attention.cuh"

template void hotrow::attention::run<__half>(cudaStream_t, Role, const JobWithOptions&, bool);
