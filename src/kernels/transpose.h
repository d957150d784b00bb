// Transposing copies.
#pragma once

#include "kernels/grid.h"

namespace tensorsmith_kernels {

// Planes that are dense along `columns` in the output and along `rows` in the input.
struct TransposeArgs {
  // One item per tile. Operands 2 and 3 are the tile's first column and first row.
  Walk walk;
  u64 columns;
  u64 rows;
  u64 out_row_stride;
  u64 in_column_stride;
  u64 width;  // 1, 2, 4 or 8
};

enum : u32 { kGpuTileEdge = 64 };

// Moves a tile through threadgroup memory, so that both its reads and its writes are dense.
template <typename Unit>
struct TransposeTiles {
  using Args = TransposeArgs;
  using Shared = Unit;
  enum : u32 {
    // Metal gives a group 32 KiB, so two groups share a tile of 8-byte units.
    kColumns = sizeof(Unit) == 8 ? kGpuTileEdge / 2 : u32(kGpuTileEdge),
    // The padding puts the elements of one row in different banks.
    kPitch = kGpuTileEdge + (sizeof(Unit) < 4 ? 4 / sizeof(Unit) : 1),
    kSharedCount = kColumns * kPitch,
    kPerThread = kColumns * kGpuTileEdge / kGroupSize
  };

  static TS_FUNCTION u32 team(TS_CONSTANT Args& /*args*/) {
    return u32(kGpuTileEdge) / kColumns * kGroupSize;
  }

  // The first column of this group's part of the tile.
  static TS_FUNCTION u32 skipped(Member member) { return member.rank / kGroupSize * kColumns; }

  static TS_FUNCTION u32 within_tile(u64 size, u64 first) {
    return size - first < kGpuTileEdge ? u32(size - first) : u32(kGpuTileEdge);
  }

  static TS_FUNCTION void gather(Operands operands, TS_CONSTANT Args& args, Member member,
                                 TS_THREADGROUP Shared* tile) {
    const u32 columns = within_tile(args.columns, member.place.at[2]);
    const u32 row = member.lane % kGpuTileEdge;
    const u32 first = member.lane / kGpuTileEdge;
    const u32 step = u32(kGroupSize) / kGpuTileEdge;
    if (row >= within_tile(args.rows, member.place.at[3])) return;
    u64 at =
        member.place.at[1] + (skipped(member) + first) * args.in_column_stride + row * sizeof(Unit);
    // All loads come before the first store, so that they are in flight together.
    Unit held[kPerThread];
    TS_UNROLL
    for (u32 i = 0; i < kPerThread; ++i) {
      held[i] = skipped(member) + first + i * step < columns
                    ? *reinterpret_cast<TS_DEVICE const Unit*>(operands.base[1] + at)
                    : Unit(0);
      at += step * args.in_column_stride;
    }
    TS_UNROLL
    for (u32 i = 0; i < kPerThread; ++i) tile[(first + i * step) * kPitch + row] = held[i];
  }

  static TS_FUNCTION void finish(Operands operands, TS_CONSTANT Args& args, Member member,
                                 TS_THREADGROUP const Shared* tile) {
    const u32 rows = within_tile(args.rows, member.place.at[3]);
    const u32 column = member.lane % kColumns;
    const u32 first = member.lane / kColumns;
    const u32 step = u32(kGroupSize) / kColumns;
    if (skipped(member) + column >= within_tile(args.columns, member.place.at[2])) return;
    u64 at = member.place.at[0] + first * args.out_row_stride +
             (skipped(member) + column) * sizeof(Unit);
    TS_UNROLL
    for (u32 i = 0; i < kPerThread; ++i) {
      const u32 row = first + i * step;
      if (row < rows) {
        *reinterpret_cast<TS_DEVICE Unit*>(operands.base[0] + at) = tile[column * kPitch + row];
      }
      at += step * args.out_row_stride;
    }
  }
};

}  // namespace tensorsmith_kernels
