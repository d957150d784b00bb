// Elements as numbers. Arithmetic is done in one of three domains: i64 for bool and the integers,
// float for float32 and the 16-bit floats, and double where the device has it.
#pragma once

#include "kernels/grid.h"
#include "kernels/number.h"

#if !defined(__METAL_VERSION__)
#include <cmath>
#endif

namespace tensorsmith_kernels {

TS_FUNCTION bool is_float_type(u32 type) { return type >= kFloat32; }

// The last argument chooses the domain.
TS_FUNCTION i64 value_of(u64 bits, u32 type, i64 /*domain*/) {
  return i64(cast_integer(bits, type, kInt64));
}
TS_FUNCTION float value_of(u64 bits, u32 type, float /*domain*/) {
  if (type == kBool) return bits != 0 ? 1.0F : 0.0F;
  return float_of(type == kFloat32 ? u32(bits) : widen_float(u32(bits), type));
}
TS_FUNCTION u64 element_of(i64 value, u32 type) {
  return type == kBool ? u64(value != 0) : u64(value);
}
TS_FUNCTION u64 element_of(float value, u32 type) {
  if (type == kBool) return u64(value != 0.0F);
  return type == kFloat32 ? bits_of(value) : narrow_float(bits_of(value), type);
}

#if !defined(__METAL_VERSION__)
TS_FUNCTION double value_of(u64 bits, u32 type, double /*domain*/) {
  double value = bits != 0 ? 1 : 0;
  if (type != kBool) memcpy(&value, &bits, sizeof value);
  return value;
}
TS_FUNCTION u64 element_of(double value, u32 type) {
  u64 bits = u64(value != 0);
  if (type != kBool) memcpy(&bits, &value, sizeof bits);
  return bits;
}
#endif

template <typename T>
TS_FUNCTION T load_value(TS_DEVICE const u8* at, u32 type) {
  return value_of(load_bits(at, width_of(type)), type, T(0));
}

template <typename T>
TS_FUNCTION void store_value(TS_DEVICE u8* at, u32 type, T value) {
  store_bits(at, width_of(type), element_of(value, type));
}

// Integers wrap around, as PyTorch's do.
TS_FUNCTION i64 plus(i64 a, i64 b) { return i64(u64(a) + u64(b)); }
TS_FUNCTION i64 times(i64 a, i64 b) { return i64(u64(a) * u64(b)); }
template <typename T>
TS_FUNCTION T plus(T a, T b) {
  return a + b;
}
template <typename T>
TS_FUNCTION T times(T a, T b) {
  return a * b;
}

// NOLINTBEGIN(misc-redundant-expression): only a NaN differs from itself, and these two keep it.
template <typename T>
TS_FUNCTION T larger(T a, T b) {
  return a > b || a != a ? a : b;
}
template <typename T>
TS_FUNCTION T smaller(T a, T b) {
  return a < b || a != a ? a : b;
}
// NOLINTEND(misc-redundant-expression)

#if defined(__METAL_VERSION__)
#define TS_MATH metal::precise
#define TS_EXACT_MATH metal
#else
#define TS_MATH std
#define TS_EXACT_MATH std
#endif

// The platform's own functions. The cpu back end has a vectorisable version.
struct LibraryMath {
  template <typename T>
  static TS_FUNCTION T exp(T x) {
    return TS_MATH::exp(x);
  }
  template <typename T>
  static TS_FUNCTION T log(T x) {
    return TS_MATH::log(x);
  }
  template <typename T>
  static TS_FUNCTION T tanh(T x) {
#if defined(__METAL_VERSION__)
    x = larger(smaller(x, T(20)), T(-20));  // Metal's has overflowed to NaN on large arguments.
#endif
    return TS_MATH::tanh(x);
  }
};

template <typename Math, typename T>
TS_FUNCTION T sigmoid_of(T x) {
  return T(1) / (T(1) + Math::exp(-x));
}

// Runs one item of a compute kernel in the domain of `args.type`.
template <typename Args>
TS_FUNCTION void run_item(Operands operands, TS_CONSTANT Args& args, Place place) {
#if !defined(__METAL_VERSION__)
  if (args.type == kFloat64) return run_in(double(0), operands, args, place);
#endif
  if (is_float_type(args.type)) return run_in(0.0F, operands, args, place);
  run_in(i64(0), operands, args, place);
}

}  // namespace tensorsmith_kernels
