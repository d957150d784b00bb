#include <metal_stdlib>

#include "kernels/reduce.h"

using namespace tensorsmith_kernels;

kernel void reduce_items(device u8* out [[buffer(0)]], device u8* in [[buffer(1)]],
                         constant ReduceArgs& args [[buffer(4)]], constant u64& first [[buffer(5)]],
                         uint id [[thread_position_in_grid]]) {
  const Operands operands = {{out, in, out, out}};
  run_item(operands, args, first + id);
}
