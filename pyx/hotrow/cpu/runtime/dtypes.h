/* The element types that kernels tell apart. Anything else is OTHER_DTYPE, and can only be copied. */
#ifndef HOTROW_DTYPES_H
#define HOTROW_DTYPES_H

enum { FLOAT32, BFLOAT16, FLOAT16, INT32, INT64, OTHER_DTYPE };

#endif
