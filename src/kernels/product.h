// A matrix product, one element per item, for the types and shapes that no library takes.
#pragma once

#include "kernels/value.h"

namespace tensorsmith_kernels {

// Partial sums of so many terms keep a long product from losing its small ones.
enum : u32 { kTermsPerPartialSum = 256 };

struct ProductArgs {
  // Operands 1 and 2 are the starts of the element's row and column.
  Walk walk;
  u64 depth;
  u64 row_step;
  u64 column_step;
  u32 type;
  u32 accumulate;
};

template <typename T>
TS_FUNCTION void run_in(T /*domain*/, Operands operands, TS_CONSTANT ProductArgs& args,
                        Place place) {
  TS_DEVICE u8* out = operands.base[0] + place.at[0];
  TS_DEVICE const u8* row = operands.base[1] + place.at[1];
  TS_DEVICE const u8* column = operands.base[2] + place.at[2];
  T total = args.accumulate != 0 ? load_value<T>(out, args.type) : T(0);
  for (u64 first = 0; first < args.depth; first += kTermsPerPartialSum) {
    T partial = T(0);
    for (u64 k = first; k < first + kTermsPerPartialSum && k < args.depth; ++k) {
      partial = plus(partial, times(load_value<T>(row + k * args.row_step, args.type),
                                    load_value<T>(column + k * args.column_step, args.type)));
    }
    total = plus(total, partial);
  }
  store_value(out, args.type, total);
}

}  // namespace tensorsmith_kernels
