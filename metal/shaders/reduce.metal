#include <metal_stdlib>

#include "entry.h"
#include "kernels/reduce_packs.h"

using namespace tensorsmith_kernels;

TS_REDUCE_KERNELS(TS_ALONE_ENTRY, TS_TEAM_ENTRY)
