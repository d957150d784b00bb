// Strided, transposing and casting copies.
#pragma once

#include "kernels/number.h"
#include "kernels/walk.h"

namespace tensorsmith_kernels {

struct CopyArgs {
  Walk walk;
  u32 from;  // element types; equal when the bytes move unchanged
  u32 to;
  u64 width;  // bytes per item when they move unchanged: 1, 2, 4, 8 or 16
};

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

TS_FUNCTION void move_item(TS_DEVICE u8* out, TS_DEVICE const u8* in, TS_CONSTANT Walk& walk,
                           u32 width, u64 item) {
  const Position<2> position = locate<2>(walk, item);
  if (width == 16) {
    *reinterpret_cast<TS_DEVICE Chunk*>(out + position.at[0]) =
        *reinterpret_cast<TS_DEVICE const Chunk*>(in + position.at[1]);
  } else {
    store_bits(out + position.at[0], width, load_bits(in + position.at[1], width));
  }
}

TS_FUNCTION void cast_item(TS_DEVICE u8* out, TS_DEVICE const u8* in, TS_CONSTANT Walk& walk,
                           u32 from, u32 to, u64 item) {
  const Position<2> position = locate<2>(walk, item);
  const u64 bits = load_bits(in + position.at[1], width_of(from));
  store_bits(out + position.at[0], width_of(to), cast_bits(bits, from, to));
}

// The side of a tile that is small enough for one GPU thread.
enum : u32 { kThreadTileEdge = 4 };

// One thread moves a whole tile of `edge` by `edge` elements.
TS_FUNCTION void transpose_tile(TS_DEVICE u8* out, TS_DEVICE const u8* in,
                                TS_CONSTANT TransposeArgs& args, u32 width, u32 edge, u64 item) {
  const Position<4> tile = locate<4>(args.walk, item);
  const u64 columns = args.columns - tile.at[2] < edge ? args.columns - tile.at[2] : edge;
  const u64 rows = args.rows - tile.at[3] < edge ? args.rows - tile.at[3] : edge;
  const u64 out_row_stride = args.out_row_stride;
  const u64 in_column_stride = args.in_column_stride;
  for (u64 row = 0; row < rows; ++row) {
    for (u64 column = 0; column < columns; ++column) {
      const u64 bits = load_bits(in + tile.at[1] + column * in_column_stride + row * width, width);
      store_bits(out + tile.at[0] + row * out_row_stride + column * width, width, bits);
    }
  }
}

}  // namespace tensorsmith_kernels
