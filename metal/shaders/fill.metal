#include <metal_stdlib>

#include "entry.h"
#include "kernels/fill.h"

using namespace tensorsmith_kernels;

TS_FILL_KERNELS(TS_ALONE_ENTRY, TS_TEAM_ENTRY)
