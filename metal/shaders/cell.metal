#include <metal_stdlib>

#include "entry.h"
#include "kernels/cell.h"

using namespace tensorsmith_kernels;

TS_CELL_KERNELS(TS_ALONE_ENTRY, TS_TEAM_ENTRY)
