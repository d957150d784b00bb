// Strided and casting copies.
#pragma once

#include "kernels/grid.h"
#include "kernels/packs.h"

namespace tensorsmith_kernels {

struct CopyArgs {
  Walk walk;
  u32 from;  // element types; equal when the bytes move unchanged
  u32 to;
  u64 width;  // bytes per item when they move unchanged: 1, 2, 4, 8 or 16
};

template <typename Unit>
struct MoveUnits {
  using Args = CopyArgs;
  enum : u32 { kItemsPerThread = sizeof(Unit) == 16 ? 1 : 4 };
  static TS_FUNCTION void run(Operands operands, TS_CONSTANT Args& /*args*/, Place place) {
    *reinterpret_cast<TS_DEVICE Unit*>(operands.base[0] + place.at[0]) =
        *reinterpret_cast<TS_DEVICE const Unit*>(operands.base[1] + place.at[1]);
  }
};

TS_FUNCTION void run_item(Operands operands, TS_CONSTANT CopyArgs& args, Place place) {
  const u64 bits = load_bits(operands.base[1] + place.at[1], width_of(args.from));
  store_bits(operands.base[0] + place.at[0], width_of(args.to),
             cast_bits(bits, args.from, args.to));
}

// Casts between float32, float16 and bfloat16, to the same bits as `cast_bits`.
template <u32 To, u32 From>
struct CastPacks {
  using Args = CopyArgs;
  enum : u32 { kItemsPerThread = 1, kCount = 8 };

  static TS_FUNCTION u32 cast_number(u32 code) {
    const float value = decode<From>(code);
    if (To != kFloat16) return encode<To>(value);
    // Metal may flush a subnormal float32 to a zero of either sign.
    return (half_of(value) & 0x7fff) | ((bits_of(value) >> 16) & 0x8000);
  }

  static TS_FUNCTION void run(Operands operands, TS_CONSTANT Args& /*args*/, Place place) {
    const Pack<From, kCount> in = load_pack<Pack<From, kCount>>(operands.base[1] + place.at[1]);
    Pack<To, kCount> out;
    bool has_nan = false;
    TS_UNROLL
    for (u32 i = 0; i < kCount; ++i) {
      out.codes[i] = cast_number(in.codes[i]);
      has_nan |= (bits_of(decode<From>(in.codes[i])) & 0x7fffffff) > kFloatInfinity;
    }
    if (has_nan) {
      TS_UNROLL
      for (u32 i = 0; i < kCount; ++i) out.codes[i] = u32(cast_bits(in.codes[i], From, To));
    }
    store_pack(operands.base[0] + place.at[0], out);
  }
};

}  // namespace tensorsmith_kernels
