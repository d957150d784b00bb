#include <metal_stdlib>

#include "entry.h"
#include "kernels/product.h"

using namespace tensorsmith_kernels;

TS_PRODUCT_KERNELS(TS_ALONE_ENTRY, TS_TEAM_ENTRY)
