#include <metal_stdlib>

#include "kernels/fill.h"

using namespace tensorsmith_kernels;

kernel void fill_runs(device u8* out [[buffer(0)]], constant FillArgs& args [[buffer(4)]],
                      constant u64& first [[buffer(5)]], uint id [[thread_position_in_grid]]) {
  fill_item(out, args, first + id);
}
