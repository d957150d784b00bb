// Adjacent float32, float16 or bfloat16 elements that move 16 bytes at a time.
#pragma once

#include "kernels/number.h"

#if defined(__CUDACC__) && !defined(__METAL_VERSION__)
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#endif

namespace tensorsmith_kernels {

// The GPUs' own conversions round as number.h does and keep subnormal halves, but give other NaNs.
#if defined(__METAL_VERSION__)
TS_FUNCTION float float_of_half(u32 code) { return float(as_type<half>(u16(code))); }
TS_FUNCTION u32 half_of(float value) { return as_type<u16>(half(value)); }
#elif defined(__CUDACC__)
TS_FUNCTION float float_of_half(u32 code) { return __half2float(__ushort_as_half(u16(code))); }
TS_FUNCTION u32 half_of(float value) { return __half_as_ushort(__float2half_rn(value)); }
#else
TS_FUNCTION float float_of_half(u32 code) { return float_of(widen_float(code, kFloat16)); }
TS_FUNCTION u32 half_of(float value) { return narrow_float(bits_of(value), kFloat16); }
#endif

#if defined(__CUDACC__) && !defined(__METAL_VERSION__)
TS_FUNCTION u32 bfloat_of(float value) { return __bfloat16_as_ushort(__float2bfloat16_rn(value)); }
#else  // Metal has no bfloat before macOS 14.
TS_FUNCTION u32 bfloat_of(float value) { return narrow_float(bits_of(value), kBFloat16); }
#endif

// These two are for arithmetic, where one NaN is as good as another.
template <u32 Type>
TS_FUNCTION float decode(u32 code) {
  if (Type == kFloat16) return float_of_half(code);
  return float_of(Type == kBFloat16 ? code << 16 : code);
}

template <u32 Type>
TS_FUNCTION u32 encode(float value) {
  if (Type == kFloat16) return half_of(value);
  return Type == kBFloat16 ? bfloat_of(value) : bits_of(value);
}

// The elements' bits. `Count` of them fill one or two chunks, at an address aligned to 16.
template <u32 Type, u32 Count = (Type == kFloat32 ? 4 : 8)>
struct Pack {
  enum : u32 { kCount = Count, kPerChunk = Type == kFloat32 ? 4 : 8 };
  u32 codes[Count];
};

template <typename P>
TS_FUNCTION P load_pack(TS_DEVICE const u8* at) {
  P pack;
  TS_UNROLL
  for (u32 c = 0; c < u32(P::kCount) / P::kPerChunk; ++c) {
    const Chunk chunk = reinterpret_cast<TS_DEVICE const Chunk*>(at)[c];
    const u32 words[4] = {chunk.x, chunk.y, chunk.z, chunk.w};
    TS_UNROLL
    for (u32 i = 0; i < P::kPerChunk; ++i) {
      pack.codes[c * P::kPerChunk + i] =
          P::kPerChunk == 4 ? words[i % 4] : (words[i / 2] >> (i % 2 * 16)) & 0xffff;
    }
  }
  return pack;
}

template <typename P>
TS_FUNCTION void store_pack(TS_DEVICE u8* at, P pack) {
  TS_UNROLL
  for (u32 c = 0; c < u32(P::kCount) / P::kPerChunk; ++c) {
    u32 words[4];
    TS_UNROLL
    for (u32 i = 0; i < 4; ++i) {
      const u32 first = c * P::kPerChunk + i * (P::kPerChunk / 4);
      words[i] = pack.codes[first];
      if (P::kPerChunk == 8) words[i] |= pack.codes[first | 1] << 16;
    }
    const Chunk chunk = {words[0], words[1], words[2], words[3]};
    reinterpret_cast<TS_DEVICE Chunk*>(at)[c] = chunk;
  }
}

}  // namespace tensorsmith_kernels
