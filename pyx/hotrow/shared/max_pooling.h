/* The poolings that choose among a bag's items, column by column, and take no per-sample weights.

   A column's *winner* is the first item, unless a later one is greater than the winner so far: so, as in torch, the
   first of equal values wins, and a NaN only as the first item. POOL_MAX gives the winner's value. POOL_WINNERS gives
   the bits of an int32 instead: the winner's position among the feature's ids, counted from 1. No item gives 0. */
#ifndef HOTROW_MAX_POOLING_H
#define HOTROW_MAX_POOLING_H

#include "hotrow/shared/specs.h"

enum { POOL_MAX = POOL_NONE + 1, POOL_WINNERS };

#endif
