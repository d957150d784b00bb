// Fills runs of elements, one aligned 16-byte chunk per item.
#pragma once

#include "kernels/grid.h"

namespace tensorsmith_kernels {

struct FillArgs {
  // Operand 0 is the start of a run. Operand 1 counts along the run in steps of 16.
  Walk walk;
  u64 run_bytes;
  u64 pattern[2];  // the element, repeated
  u64 width;       // of the element
};

struct FillRuns {
  using Args = FillArgs;
  enum : u32 { kItemsPerThread = 1 };

  static TS_FUNCTION void run(Operands operands, TS_CONSTANT Args& args, Place place) {
    TS_DEVICE u8* out = operands.base[0];
    const u64 run_begin = place.at[0];
    const u64 run_end = run_begin + args.run_bytes;
    const u64 chunk = (run_begin & ~u64(15)) + place.at[1];
    const u64 begin = chunk > run_begin ? chunk : run_begin;
    const u64 end = chunk + 16 < run_end ? chunk + 16 : run_end;
    if (begin + 16 == end) {
      const u64 low = args.pattern[0];
      const u64 high = args.pattern[1];
      const Chunk value = {u32(low), u32(low >> 32), u32(high), u32(high >> 32)};
      *reinterpret_cast<TS_DEVICE Chunk*>(out + begin) = value;
      return;
    }
    for (u64 at = begin; at < end; at += args.width) {
      store_bits(out + at, u32(args.width), args.pattern[0]);
    }
  }
};

}  // namespace tensorsmith_kernels
