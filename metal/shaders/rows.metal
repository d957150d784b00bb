#include <metal_stdlib>

#include "kernels/rows.h"

using namespace tensorsmith_kernels;

kernel void gather_rows(device u8* out [[buffer(0)]], device u8* in [[buffer(1)]],
                        device u8* indices [[buffer(2)]], constant GatherArgs& args [[buffer(4)]],
                        constant u64& first [[buffer(5)]], uint id [[thread_position_in_grid]]) {
  const Operands operands = {{out, in, indices, out}};
  run_item(operands, args, first + id);
}

kernel void scatter_rows(device u8* out [[buffer(0)]], device u8* in [[buffer(1)]],
                         device u8* indices [[buffer(2)]], constant ScatterArgs& args [[buffer(4)]],
                         constant u64& first [[buffer(5)]], uint id [[thread_position_in_grid]]) {
  const Operands operands = {{out, in, indices, out}};
  run_item(operands, args, first + id);
}
