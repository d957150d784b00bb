// Picks rows by int64 indices, which are already known to be in range, and adds them back.
#pragma once

#include "kernels/value.h"

namespace tensorsmith_kernels {

struct GatherArgs {
  // Operand 1 is the element's place in row 0 of the input, and operand 2 its index.
  Walk walk;
  u64 row_step;
  u64 width;
};

TS_FUNCTION void run_item(Operands operands, TS_CONSTANT GatherArgs& args, Place place) {
  const u64 row = load_bits(operands.base[2] + place.at[2], 8);
  TS_DEVICE const u8* in = operands.base[1] + place.at[1] + row * args.row_step;
  const u32 width = args.width < 8 ? u32(args.width) : 8;
  for (u64 at = 0; at < args.width; at += width) {
    store_bits(operands.base[0] + place.at[0] + at, width, load_bits(in + at, width));
  }
}

// One item takes a whole column, so that repeated indices add up in a fixed order.
struct ScatterArgs {
  // Operands 0 and 1 are the column's place in row 0, and operand 2 the dense indices.
  Walk walk;
  u64 rows;
  u64 out_row_step;
  u64 in_row_step;
  u32 type;
};

template <typename T>
TS_FUNCTION void run_in(T /*domain*/, Operands operands, TS_CONSTANT ScatterArgs& args,
                        Place place) {
  for (u64 i = 0; i < args.rows; ++i) {
    const u64 row = load_bits(operands.base[2] + place.at[2] + 8 * i, 8);
    TS_DEVICE u8* out = operands.base[0] + place.at[0] + row * args.out_row_step;
    const T value = load_value<T>(operands.base[1] + place.at[1] + i * args.in_row_step, args.type);
    store_value(out, args.type, plus(load_value<T>(out, args.type), value));
  }
}

}  // namespace tensorsmith_kernels
