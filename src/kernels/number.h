// Casts between element types, in integer arithmetic: Metal has no double and may flush
// subnormals, and every device must give the same bits.
#pragma once

#include "kernels/portable.h"

namespace tensorsmith_kernels {

// The real element types, numbered as in tensorsmith::DType.
// clang-format off
enum : u32 {
  kBool, kUInt8, kInt8, kInt16, kInt32, kInt64, kUInt16, kUInt32, kUInt64, kFloat32, kFloat64,
  kFloat16, kBFloat16, kE4M3FN, kE5M2, kE4M3FNUZ, kE5M2FNUZ, kE8M0FNU
};
// clang-format on

enum : u32 { kFloatInfinity = 0x7f800000, kFloatNaN = 0x7fc00000 };

TS_FUNCTION u32 width_of(u32 type) {
  if (type == kInt64 || type == kUInt64 || type == kFloat64) return 8;
  if (type == kInt32 || type == kUInt32 || type == kFloat32) return 4;
  if (type == kInt16 || type == kUInt16 || type == kFloat16 || type == kBFloat16) return 2;
  return 1;
}

// Rounds the magnitude of a float32 to a smaller format, ties to even, with no upper bound.
TS_FUNCTION u32 round_magnitude(u32 magnitude, u32 fraction_bits, u32 bias) {
  const u32 exponent = magnitude >> 23;
  const u32 least_normal = 128 - bias;
  const bool normal = exponent >= least_normal;
  const u32 value = normal ? magnitude - ((127 - bias) << 23) : (magnitude & 0x7fffff) | 0x800000;
  const u32 wanted = 23 - fraction_bits + (normal ? 0 : least_normal - exponent);
  const u32 shift = wanted < 31 ? wanted : 31;
  return (value + (1U << (shift - 1)) - 1 + ((value >> shift) & 1)) >> shift;
}

TS_FUNCTION u32 widen_magnitude(u32 code, u32 fraction_bits, u32 bias) {
  if ((code >> fraction_bits) != 0) return (code << (23 - fraction_bits)) + ((127 - bias) << 23);
  return bits_of(float(i32(code)) * float_of((128 - bias - fraction_bits) << 23));
}

// The "fnuz" formats have no infinity and no negative zero; 0x80 is their NaN.
TS_FUNCTION u32 narrow_fnuz(u32 bits, u32 fraction_bits, u32 bias) {
  const u32 code = round_magnitude(bits & 0x7fffffff, fraction_bits, bias);
  if (code > 0x7f) return 0x80;
  return code == 0 ? 0 : code | ((bits >> 31) << 7);
}

// From float32 to a type from kFloat16 on.
TS_FUNCTION u32 narrow_float(u32 bits, u32 type) {
  const u32 magnitude = bits & 0x7fffffff;
  const u32 sign = bits >> 31;
  const bool nan = magnitude > kFloatInfinity;
  switch (type) {
    case kFloat16: {
      const u32 code = round_magnitude(magnitude, 10, 15);
      const u32 number = code < 0x7c00 ? code : 0x7c00;
      return (sign << 15) | (nan ? 0x7e00 | ((magnitude >> 13) & 0x3ff) : number);
    }
    case kBFloat16: return nan ? 0x7fc0 : (bits + 0x7fff + ((bits >> 16) & 1)) >> 16;
    case kE4M3FN: {
      const u32 code = round_magnitude(magnitude, 3, 7);
      return (sign << 7) | (nan ? 0x7f : (code < 0x7e ? code : 0x7e));
    }
    case kE5M2: {
      const u32 code = round_magnitude(magnitude, 2, 15);
      return (sign << 7) | (nan ? 0x7f : (code < 0x7c ? code : 0x7c));
    }
    case kE4M3FNUZ: return narrow_fnuz(bits, 3, 8);
    case kE5M2FNUZ: return narrow_fnuz(bits, 2, 16);
    default: {  // kE8M0FNU is an exponent alone
      const u32 exponent = magnitude >> 23;
      if (exponent == 0xff) return 0xff;
      return (magnitude + (exponent == 0 ? 0x3fffff : 0x400000)) >> 23;
    }
  }
}

// From a type from kFloat16 on to float32, which holds all their values.
TS_FUNCTION u32 widen_float(u32 code, u32 type) {
  const u32 low = code & 0x7f;
  const u32 byte_sign = (code >> 7) << 31;
  switch (type) {
    case kFloat16: {
      const u32 magnitude = code & 0x7fff;
      const u32 special = (magnitude > 0x7c00 ? kFloatNaN : kFloatInfinity) | (magnitude << 13);
      return ((code >> 15) << 31) |
             (magnitude >= 0x7c00 ? special : widen_magnitude(magnitude, 10, 15));
    }
    case kBFloat16: return code << 16;
    case kE4M3FN: return byte_sign | (low == 0x7f ? u32(kFloatNaN) : widen_magnitude(low, 3, 7));
    case kE5M2:
      if (low >= 0x7c) return byte_sign | (low > 0x7c ? kFloatNaN : kFloatInfinity);
      return byte_sign | widen_magnitude(low, 2, 15);
    case kE4M3FNUZ: return code == 0x80 ? u32(kFloatNaN) : byte_sign | widen_magnitude(low, 3, 8);
    case kE5M2FNUZ: return code == 0x80 ? u32(kFloatNaN) : byte_sign | widen_magnitude(low, 2, 16);
    default: return code == 0xff ? u32(kFloatNaN) : (code == 0 ? 0x400000 : code << 23);
  }
}

TS_FUNCTION u32 fraction_bits_of(u32 type) { return type == kFloat32 ? 23 : 52; }
TS_FUNCTION i32 bias_of(u32 type) { return type == kFloat32 ? 127 : 1023; }
TS_FUNCTION u64 infinity_of(u32 type) {
  return u64(2 * bias_of(type) + 1) << fraction_bits_of(type);
}

// The float32 or float64 nearest to significand * 2^exponent, ties to even, without its sign.
TS_FUNCTION u64 nearest_float(u64 significand, i32 exponent, u32 type) {
  if (significand == 0) return 0;
  const u32 zeros = leading_zeros(significand);
  const u64 aligned = significand << zeros;
  const i32 biased = exponent + 63 - i32(zeros) + bias_of(type);
  const u32 shift = 63 - fraction_bits_of(type) + (biased < 1 ? u32(1 - biased) : 0);
  if (shift > 64) return 0;
  const u64 kept = shift == 64 ? 0 : aligned >> shift;
  const u64 dropped = aligned << (64 - shift);
  const u64 tie = u64(1) << 63;
  const u64 carry = dropped > tie || (dropped == tie && (kept & 1) != 0) ? 1 : 0;
  const u64 bits = (u64(biased < 1 ? 0 : biased - 1) << fraction_bits_of(type)) + kept + carry;
  return bits < infinity_of(type) ? bits : infinity_of(type);
}

TS_FUNCTION u64 cast_integer(u64 bits, u32 from, u32 to) {
  const bool is_signed = from >= kInt8 && from <= kInt64;
  const u32 unused = 64 - 8 * width_of(from);
  u64 value = is_signed ? u64(i64(bits << unused) >> unused) : bits;
  if (from == kBool || to == kBool) value = value != 0 ? 1 : 0;
  if (to < kFloat32) return value;
  const bool negative = is_signed && i64(value) < 0;
  const u64 sign = u64(negative ? 1 : 0) << (8 * width_of(to) - 1);
  return sign | nearest_float(negative ? 0 - value : value, 0, to);
}

// A float becomes an integer by truncation, then wraps as an integer would. NaN, and magnitudes
// from 2^64 on, whose result C leaves undefined, give 0.
TS_FUNCTION u64 cast_float(u64 bits, u32 from, u32 to) {
  const u32 fraction_bits = fraction_bits_of(from);
  const u64 negative = bits >> (8 * width_of(from) - 1);
  const u64 magnitude = bits ^ (negative << (8 * width_of(from) - 1));
  if (to == kBool) return magnitude != 0 ? 1 : 0;
  const u64 fraction = magnitude & ((u64(1) << fraction_bits) - 1);
  const i32 biased = i32(magnitude >> fraction_bits);
  const u64 significand = biased == 0 ? fraction : fraction | (u64(1) << fraction_bits);
  const i32 exponent = (biased == 0 ? 1 : biased) - bias_of(from) - i32(fraction_bits);
  if (to < kFloat32) {
    if (exponent <= -64 || exponent + i32(fraction_bits) >= 64) return 0;
    const u64 whole = exponent < 0 ? significand >> u32(-exponent) : significand << u32(exponent);
    return negative != 0 ? 0 - whole : whole;
  }
  const u64 sign = negative << (8 * width_of(to) - 1);
  if (magnitude < infinity_of(from)) return sign | nearest_float(significand, exponent, to);
  const u64 quiet = fraction != 0 ? u64(1) << (fraction_bits_of(to) - 1) : 0;
  return sign | infinity_of(to) | quiet | (to == kFloat32 ? fraction >> 29 : fraction << 29);
}

// As in PyTorch, a cast to a narrow float rounds to float32 first. The result's upper bytes, beyond
// the width of `to`, mean nothing.
TS_FUNCTION u64 cast_bits(u64 bits, u32 from, u32 to) {
  const u32 wide_from = from >= kFloat16 ? u32(kFloat32) : from;
  const u32 wide_to = to >= kFloat16 ? u32(kFloat32) : to;
  if (from >= kFloat16) bits = widen_float(u32(bits), from);
  if (wide_from != wide_to) {
    bits = wide_from < kFloat32 ? cast_integer(bits, wide_from, wide_to)
                                : cast_float(bits, wide_from, wide_to);
  }
  return to >= kFloat16 ? narrow_float(u32(bits), to) : bits;
}

}  // namespace tensorsmith_kernels
