#include <metal_stdlib>

#include "kernels/cell.h"

using namespace tensorsmith_kernels;

kernel void step_cells(device u8* out [[buffer(0)]], device u8* state [[buffer(1)]],
                       device u8* cells [[buffer(2)]], device u8* gates [[buffer(3)]],
                       constant CellArgs& args [[buffer(4)]], constant u64& first [[buffer(5)]],
                       uint id [[thread_position_in_grid]]) {
  const Operands operands = {{out, state, cells, gates}};
  run_item(operands, args, first + id);
}
