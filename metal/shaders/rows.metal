#include <metal_stdlib>

#include "entry.h"
#include "kernels/rows.h"

using namespace tensorsmith_kernels;

TS_ROWS_KERNELS(TS_ALONE_ENTRY, TS_TEAM_ENTRY)
