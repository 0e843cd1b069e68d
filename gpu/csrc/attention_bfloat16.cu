#include "attention.cuh"

template void hotrow::attention::run<__nv_bfloat16>(cudaStream_t, Role, const JobWithOptions&, bool);
