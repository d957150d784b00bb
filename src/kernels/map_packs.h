// The common element-wise operations on floats, with the type and the operation fixed.
#pragma once

#include "kernels/map.h"
#include "kernels/packs.h"

namespace tensorsmith_kernels {

// The hardware's approximations, whose error is far below a 16-bit float's rounding. Metal defines
// its own only for ordinary numbers, and `holds_for` says which.
struct QuickMath {
#if defined(__METAL_VERSION__)
  static TS_FUNCTION bool holds_for(u32 op, float x) {
    return op == kLog ? x > 1e-30F && x < 1e30F : metal::fabs(x) < (op == kTanh ? 20.0F : 80.0F);
  }
  static TS_FUNCTION float of(u32 op, float x) {
    if (op == kExp) return metal::fast::exp(x);
    if (op == kLog) return x == 1.0F ? 0.0F : metal::fast::log(x);
    if (op == kTanh) return metal::precise::tanh(x);
    return metal::fast::divide(1.0F, 1.0F + metal::fast::exp(-x));
  }
#else
  static TS_FUNCTION bool holds_for(u32 /*op*/, float /*x*/) { return true; }
  static TS_FUNCTION float of(u32 op, float x) {
#if defined(__CUDA_ARCH__)
    if (op == kExp) return __expf(x);
    if (op == kLog) return __logf(x);
    if (op == kSigmoid) return __fdividef(1, 1 + __expf(-x));
#endif
    return apply<LibraryMath>(op, x, 0.0F, 0.0F);
  }
#endif
};

// One item is a pack of the output. Each input is a pack too, or one number for the whole pack.
template <u32 Type, u32 Op>
struct MapPacks {
  using Args = MapArgs;
  using Packed = Pack<Type>;
  enum : u32 {
    kItemsPerThread = 1,
    kCount = Packed::kCount,
    kInputs = Op >= kAbs ? 1 : (Op == kAdd || Op == kClamp ? 3 : 2),
    // float16 has numbers so near 1 that the approximate logarithm would show.
    kIsQuick = Type != kFloat32 &&
               (Op == kExp || Op == kSigmoid || Op == kTanh || (Op == kLog && Type == kBFloat16))
  };

  static TS_FUNCTION void load(Operands operands, TS_CONSTANT Args& args, Place place, u32 k,
                               TS_THREAD float* values) {
    if (kInputs == 1 || args.walk.strides[k][0] != 0) {
      const Packed pack = load_pack<Packed>(operands.base[k] + place.at[k]);
      TS_UNROLL
      for (u32 i = 0; i < kCount; ++i) values[i] = decode<Type>(pack.codes[i]);
      return;
    }
    const float value =
        args.types[k] == kImmediate
            ? float_of(u32(args.immediates[k]))
            : decode<Type>(u32(load_bits(operands.base[k] + place.at[k], width_of(Type))));
    TS_UNROLL
    for (u32 i = 0; i < kCount; ++i) values[i] = value;
  }

  static TS_FUNCTION void run(Operands operands, TS_CONSTANT Args& args, Place place) {
    float a[kCount];
    float b[kCount] = {};
    float c[kCount] = {};
    load(operands, args, place, 1, a);
    if (kInputs > 1) load(operands, args, place, 2, b);
    if (kInputs > 2) load(operands, args, place, 3, c);
    bool quick = kIsQuick != 0;
    TS_UNROLL
    for (u32 i = 0; i < kCount; ++i) quick &= QuickMath::holds_for(Op, a[i]);
    Packed result;
    if (quick) {
      TS_UNROLL
      for (u32 i = 0; i < kCount; ++i) result.codes[i] = encode<Type>(QuickMath::of(Op, a[i]));
    } else {
      TS_UNROLL
      for (u32 i = 0; i < kCount; ++i) {
        result.codes[i] = encode<Type>(apply<LibraryMath>(Op, a[i], b[i], c[i]));
      }
    }
    store_pack(operands.base[0] + place.at[0], result);
  }
};

}  // namespace tensorsmith_kernels
