// What differs between C++, CUDA and the Metal Shading Language. The files of this folder are
// compiled as all three, so they keep to C++14, name every address space and never use `double`.
#pragma once

#if defined(__METAL_VERSION__)
#define TS_FUNCTION inline
#define TS_DEVICE device
#define TS_CONSTANT constant
#define TS_THREAD thread
#define TS_THREADGROUP threadgroup
#elif defined(__CUDACC__)
#define TS_FUNCTION __host__ __device__ __forceinline__
#else
#define TS_FUNCTION inline __attribute__((always_inline))
#endif

#if !defined(__METAL_VERSION__)
#include <cstdint>
#include <cstring>
#define TS_DEVICE
#define TS_CONSTANT const
#define TS_THREAD
#define TS_THREADGROUP
#endif

// A small array stays in registers only if the loops over it are unrolled.
#if defined(__METAL_VERSION__) || defined(__CUDA_ARCH__)
#define TS_UNROLL _Pragma("unroll")
#else
#define TS_UNROLL
#endif

namespace tensorsmith_kernels {

using u8 = uint8_t;
using u16 = uint16_t;
using u32 = uint32_t;
using u64 = uint64_t;
using i32 = int32_t;
using i64 = int64_t;

#if defined(__METAL_VERSION__)
using Chunk = uint4;

TS_FUNCTION u32 bits_of(float value) { return as_type<u32>(value); }
TS_FUNCTION float float_of(u32 bits) { return as_type<float>(bits); }
TS_FUNCTION u32 leading_zeros32(u32 value) { return metal::clz(value); }
#else
// The widest access: 16 aligned bytes.
struct alignas(16) Chunk {
  u32 x, y, z, w;
};

TS_FUNCTION u32 bits_of(float value) {
  u32 bits = 0;
  memcpy(&bits, &value, sizeof bits);
  return bits;
}

TS_FUNCTION float float_of(u32 bits) {
  float value = 0;
  memcpy(&value, &bits, sizeof value);
  return value;
}

TS_FUNCTION u32 leading_zeros32(u32 value) {
#if defined(__CUDA_ARCH__)
  return __clz(value);
#else
  return __builtin_clz(value);
#endif
}
#endif

// `value` is not 0.
TS_FUNCTION u32 leading_zeros(u64 value) {
  const u32 high = u32(value >> 32);
  return high != 0 ? leading_zeros32(high) : 32 + leading_zeros32(u32(value));
}

// Reads 1, 2, 4 or 8 bytes from an address aligned to that width.
TS_FUNCTION u64 load_bits(TS_DEVICE const u8* at, u32 width) {
  switch (width) {
    case 1: return *at;
    case 2: return *reinterpret_cast<TS_DEVICE const u16*>(at);
    case 4: return *reinterpret_cast<TS_DEVICE const u32*>(at);
    default: return *reinterpret_cast<TS_DEVICE const u64*>(at);
  }
}

TS_FUNCTION void store_bits(TS_DEVICE u8* at, u32 width, u64 bits) {
  switch (width) {
    case 1: *at = u8(bits); break;
    case 2: *reinterpret_cast<TS_DEVICE u16*>(at) = u16(bits); break;
    case 4: *reinterpret_cast<TS_DEVICE u32*>(at) = u32(bits); break;
    default: *reinterpret_cast<TS_DEVICE u64*>(at) = bits; break;
  }
}

}  // namespace tensorsmith_kernels
