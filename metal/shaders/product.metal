#include <metal_stdlib>

#include "kernels/product.h"

using namespace tensorsmith_kernels;

kernel void multiply_items(device u8* out [[buffer(0)]], device u8* rows [[buffer(1)]],
                           device u8* columns [[buffer(2)]],
                           constant ProductArgs& args [[buffer(4)]],
                           constant u64& first [[buffer(5)]], uint id [[thread_position_in_grid]]) {
  const Operands operands = {{out, rows, columns, out}};
  run_item(operands, args, first + id);
}
