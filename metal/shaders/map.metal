#include <metal_stdlib>

#include "kernels/map.h"

using namespace tensorsmith_kernels;

kernel void map_items(device u8* out [[buffer(0)]], device u8* a [[buffer(1)]],
                      device u8* b [[buffer(2)]], device u8* c [[buffer(3)]],
                      constant MapArgs& args [[buffer(4)]], constant u64& first [[buffer(5)]],
                      uint id [[thread_position_in_grid]]) {
  const Operands operands = {{out, a, b, c}};
  run_item(operands, args, first + id);
}
