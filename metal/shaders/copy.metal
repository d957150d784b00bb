#include <metal_stdlib>

#include "kernels/copy.h"

using namespace tensorsmith_kernels;

kernel void move_items(device u8* out [[buffer(0)]], device const u8* in [[buffer(1)]],
                       constant CopyArgs& args [[buffer(4)]], constant u64& first [[buffer(5)]],
                       uint id [[thread_position_in_grid]]) {
  move_item(out, in, args.walk, u32(args.width), first + id);
}

kernel void cast_items(device u8* out [[buffer(0)]], device const u8* in [[buffer(1)]],
                       constant CopyArgs& args [[buffer(4)]], constant u64& first [[buffer(5)]],
                       uint id [[thread_position_in_grid]]) {
  cast_item(out, in, args.walk, args.from, args.to, first + id);
}

kernel void transpose_tiles(device u8* out [[buffer(0)]], device const u8* in [[buffer(1)]],
                            constant TransposeArgs& args [[buffer(4)]],
                            constant u64& first [[buffer(5)]],
                            uint id [[thread_position_in_grid]]) {
  transpose_tile(out, in, args, u32(args.width), kThreadTileEdge, first + id);
}
