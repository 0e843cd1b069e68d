#include "attention.cuh"

template void hotrow::attention::run<float>(cudaStream_t, Role, const JobWithOptions&, bool);
