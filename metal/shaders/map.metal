#include <metal_stdlib>

#include "entry.h"
#include "kernels/map_packs.h"

using namespace tensorsmith_kernels;

TS_MAP_KERNELS(TS_ALONE_ENTRY, TS_TEAM_ENTRY)
