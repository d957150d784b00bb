// How a GPU's threads share the items of a walk. A kernel is a struct of one of two kinds.
//
// In the first, threads work alone. It has `kItemsPerThread`, and `run` for one item.
// In the second, `team(args)` threads work on each item. They `gather` into `kSharedCount` elements
// of threadgroup memory, wait at a barrier, and `finish`.
#pragma once

#include "kernels/walk.h"

namespace tensorsmith_kernels {

enum : u32 { kGroupSize = 256 };

// The base of each operand's buffer, which is aligned to 16 bytes on a GPU.
struct Operands {
  TS_DEVICE u8* base[kMaxOperands];
};

using Place = Position<kMaxOperands>;

TS_FUNCTION void move_along(TS_CONSTANT Walk& walk, u32 d, u32 steps, TS_THREAD u32* moved) {
  TS_UNROLL
  for (u32 k = 0; k < kMaxOperands; ++k) moved[k] += steps * u32(walk.strides[k][d]);
}

// Moves along dimension `d`, and returns the item's number among the dimensions after it.
TS_FUNCTION u32 peel(TS_CONSTANT Walk& walk, u32 d, u32 item, TS_THREAD u32* moved) {
  const u32 rest = item / u32(walk.sizes[d]);
  move_along(walk, d, item - rest * u32(walk.sizes[d]), moved);
  return rest;
}

// `locate` in 32 bits. The host cuts a GPU's walks until their counts and reaches fit.
TS_FUNCTION Place place_of(TS_CONSTANT Walk& walk, u32 item) {
  const u32 last = u32(walk.rank) - 1;
  u32 moved[kMaxOperands] = {0, 0, 0, 0};
  // Nearly every walk has one dimension or two, and needs no loop.
  if (last == 0) {
    move_along(walk, 0, item, moved);
  } else if (last == 1) {
    move_along(walk, 1, peel(walk, 0, item, moved), moved);
  } else {
    for (u32 d = 0; d < last; ++d) item = peel(walk, d, item, moved);
    move_along(walk, last, item, moved);
  }
  Place place;
  TS_UNROLL
  for (u32 k = 0; k < kMaxOperands; ++k) place.at[k] = walk.offsets[k] + moved[k];
  return place;
}

template <typename Kernel, typename Args>
TS_FUNCTION void run_alone(Operands operands, TS_CONSTANT Args& args, u32 group, u32 lane) {
  TS_UNROLL
  for (u32 i = 0; i < Kernel::kItemsPerThread; ++i) {
    const u32 item = (group * Kernel::kItemsPerThread + i) * kGroupSize + lane;
    if (item < u32(args.walk.count)) Kernel::run(operands, args, place_of(args.walk, item));
  }
}

// One thread of a team.
struct Member {
  Place place;
  u32 rank;       // in the team
  u32 lane;       // in the threadgroup
  bool has_item;  // false for the teams that pad the last group
};

TS_FUNCTION Member member_of(TS_CONSTANT Walk& walk, u32 team, u32 group, u32 lane) {
  const u32 number = group * kGroupSize + lane;
  // The first form shows the compiler that the whole group has one item.
  const u32 item = team >= kGroupSize ? group / (team / kGroupSize) : number / team;
  const Member member = {place_of(walk, item), number - item * team, lane, item < u32(walk.count)};
  return member;
}

// The kernel that takes any types and strides, through the `run_item` for its arguments.
template <typename Arguments>
struct AnyItems {
  using Args = Arguments;
  enum : u32 { kItemsPerThread = 1 };
  static TS_FUNCTION void run(Operands operands, TS_CONSTANT Args& args, Place place) {
    run_item(operands, args, place);
  }
};

}  // namespace tensorsmith_kernels
