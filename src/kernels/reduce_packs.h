// Passes of a reduction over floats, with the type and the operation fixed. Results are float32.
#pragma once

#include "kernels/packs.h"
#include "kernels/reduce.h"

namespace tensorsmith_kernels {

// Folding this with a number leaves the number as it is.
TS_FUNCTION float neutral_for(u32 op) {
  const u32 minus = 0x80000000;
  return float_of(op == kSum ? minus : (op == kLargest ? minus : 0) | kFloatInfinity);
}

// Folds the packs from byte `first` on, `step` apart, that end by `end`: one total for each place.
template <u32 Type, u32 Op, typename Index>
TS_FUNCTION void fold_packs(TS_DEVICE const u8* in, Index first, Index step, Index end,
                            TS_THREAD float* totals) {
  TS_UNROLL
  for (u32 i = 0; i < Pack<Type>::kCount; ++i) totals[i] = neutral_for(Op);
  for (Index at = first; at + 16 <= end; at += step) {
    const Pack<Type> pack = load_pack<Pack<Type>>(in + at);
    TS_UNROLL
    for (u32 i = 0; i < Pack<Type>::kCount; ++i) {
      totals[i] = fold(Op, totals[i], decode<Type>(pack.codes[i]));
    }
  }
}

// One item is a pack of neighbouring results.
template <u32 Type, u32 Op>
struct FoldColumns {
  using Args = ReduceArgs;
  enum : u32 { kItemsPerThread = 1, kCount = Pack<Type>::kCount };

  static TS_FUNCTION void run(Operands operands, TS_CONSTANT Args& args, Place place) {
    float totals[kCount];
    fold_packs<Type, Op, u64>(operands.base[1] + place.at[1], place.at[2], args.step, args.length,
                              totals);
    Pack<kFloat32, kCount> results;
    TS_UNROLL
    for (u32 i = 0; i < kCount; ++i) results.codes[i] = bits_of(totals[i]);
    store_pack(operands.base[0] + place.at[0], results);
  }
};

// The most elements that one team folds.
enum : u32 { kLongestRun = 16384 };

// One item is a run of adjacent elements, which may begin and end anywhere.
template <u32 Type, u32 Op>
struct FoldRuns {
  using Args = ReduceArgs;
  using Shared = float;
  enum : u32 { kSharedCount = kGroupSize, kWidth = Type == kFloat32 ? 4 : 2 };

  static TS_FUNCTION u32 team(TS_CONSTANT Args& args) { return args.team; }

  static TS_FUNCTION float fold_singly(float total, TS_DEVICE const u8* in, u32 first, u32 step,
                                       u32 end) {
    for (u32 at = first; at < end; at += step) {
      total = fold(Op, total, decode<Type>(u32(load_bits(in + at, kWidth))));
    }
    return total;
  }

  static TS_FUNCTION void gather(Operands operands, TS_CONSTANT Args& args, Member member,
                                 TS_THREADGROUP Shared* partial) {
    if (!member.has_item) return;
    const u64 begin = member.place.at[1] + member.place.at[2];
    TS_DEVICE const u8* in = operands.base[1] + begin;
    const u32 size = u32(smaller<u64>(args.span, args.length - member.place.at[2]));
    const u32 head = smaller(size, (16 - u32(begin) % 16) % 16);
    const u32 tail = size - (size - head) % 16;
    float totals[Pack<Type>::kCount];
    fold_packs<Type, Op, u32>(in, head + member.rank * 16, args.team * 16, tail, totals);
    float total = totals[0];
    TS_UNROLL
    for (u32 i = 1; i < Pack<Type>::kCount; ++i) total = fold(Op, total, totals[i]);
    total = fold_singly(total, in, member.rank * kWidth, args.team * kWidth, head);
    partial[member.lane] =
        fold_singly(total, in, tail + member.rank * kWidth, args.team * kWidth, size);
  }

  static TS_FUNCTION void finish(Operands operands, TS_CONSTANT Args& args, Member member,
                                 TS_THREADGROUP const Shared* partial) {
    if (!member.has_item || member.rank != 0) return;
    // By sixteens, so that a sum does not lose its small terms.
    const u32 batch = smaller<u32>(args.team, 16);
    float total = neutral_for(Op);
    for (u32 first = member.lane; first < member.lane + args.team; first += batch) {
      float some = partial[first];
      for (u32 i = 1; i < batch; ++i) some = fold(Op, some, partial[first + i]);
      total = fold(Op, total, some);
    }
    *reinterpret_cast<TS_DEVICE float*>(operands.base[0] + member.place.at[0]) = total;
  }
};

}  // namespace tensorsmith_kernels
