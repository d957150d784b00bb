// How a kernel finds its elements.
#pragma once

#include "kernels/portable.h"

namespace tensorsmith_kernels {

enum : u32 { kMaxDims = 8, kMaxOperands = 4 };

// `count` items laid over `rank` dimensions, the fastest first. Offsets and strides are in bytes.
// Operand 0 is the one written.
struct Walk {
  u64 count;
  u64 rank;
  u64 sizes[kMaxDims];
  u64 offsets[kMaxOperands];
  u64 strides[kMaxOperands][kMaxDims];
};

template <u32 Operands>
struct Position {
  u64 at[Operands];
};

template <u32 Operands, typename Counter>
TS_FUNCTION Position<Operands> locate_with(TS_CONSTANT Walk& walk, Counter item) {
  Position<Operands> position;
  for (u32 k = 0; k < Operands; ++k) position.at[k] = walk.offsets[k];
  const u32 last = u32(walk.rank) - 1;
  for (u32 d = 0; d < last; ++d) {
    const Counter size = Counter(walk.sizes[d]);
    const Counter rest = item / size;
    const Counter step = item - rest * size;
    for (u32 k = 0; k < Operands; ++k) position.at[k] += step * walk.strides[k][d];
    item = rest;
  }
  for (u32 k = 0; k < Operands; ++k) position.at[k] += item * walk.strides[k][last];
  return position;
}

// For the host, which divides 32-bit numbers faster. Byte positions are 64-bit either way.
template <u32 Operands>
TS_FUNCTION Position<Operands> locate(TS_CONSTANT Walk& walk, u64 item) {
  if ((walk.count >> 32) == 0) return locate_with<Operands, u32>(walk, u32(item));
  return locate_with<Operands, u64>(walk, item);
}

}  // namespace tensorsmith_kernels
