#include <metal_stdlib>

#include "entry.h"
#include "kernels/copy.h"
#include "kernels/transpose.h"

using namespace tensorsmith_kernels;

TS_COPY_KERNELS(TS_ALONE_ENTRY, TS_TEAM_ENTRY)
