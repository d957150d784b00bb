// One pass of a reduction: each item folds a few elements that lie `step` bytes apart. Passes form
// a tree, so sums keep their accuracy and come out the same on every run.
#pragma once

#include "kernels/value.h"

namespace tensorsmith_kernels {

enum : u32 { kSum, kLargest, kSmallest };

struct ReduceArgs {
  // Operand 1 is the start of a block of `length` bytes, and operand 2 the item's place in it.
  Walk walk;
  u64 step;
  u64 length;
  u64 span;  // an item folds nothing this far from its place
  u32 type;
  u32 result_type;
  u32 op;
  u32 team;  // a power of two; only for FoldRuns
};

template <typename T>
TS_FUNCTION T fold(u32 op, T a, T b) {
  if (op == kSum) return plus(a, b);
  return op == kLargest ? larger(a, b) : smaller(a, b);
}

template <typename T>
TS_FUNCTION void run_in(T /*domain*/, Operands operands, TS_CONSTANT ReduceArgs& args,
                        Place place) {
  TS_DEVICE const u8* block = operands.base[1] + place.at[1];
  T result = load_value<T>(block + place.at[2], args.type);
  const u64 end = smaller<u64>(args.length, place.at[2] + args.span);
  for (u64 at = place.at[2] + args.step; at < end; at += args.step) {
    result = fold(args.op, result, load_value<T>(block + at, args.type));
  }
  store_value(operands.base[0] + place.at[0], args.result_type, result);
}

}  // namespace tensorsmith_kernels
