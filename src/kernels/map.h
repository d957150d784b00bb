// Element-wise arithmetic on up to three inputs.
#pragma once

#include "kernels/value.h"

namespace tensorsmith_kernels {

// clang-format off
enum : u32 {
  kAdd, kMul, kDiv, kDivTrunc, kDivFloor, kRemainder, kPow, kMaximum, kMinimum, kClamp, kWhere,
  kEq, kNe, kLt, kLe, kGt, kGe, kIsFinite, kAnd, kOr, kXor,
  kAbs, kExp, kLog, kSqrt, kSigmoid, kTanh, kMapOpCount
};
// clang-format on

// In place of an input's type: its one value is in `immediates`.
enum : u32 { kImmediate = 255 };

struct MapArgs {
  Walk walk;
  u64 immediates[kMaxOperands];  // the bits of a number of the domain
  u32 types[kMaxOperands];       // each is `type`, kBool or kImmediate
  u32 type;
  u32 op;
};

TS_FUNCTION i64 integer_power(i64 base, i64 exponent) {
  if (exponent < 0) return base == 1 || base == -1 ? ((exponent & 1) != 0 ? base : 1) : 0;
  i64 power = 1;
  for (; exponent != 0; exponent >>= 1) {
    if ((exponent & 1) != 0) power = times(power, base);
    base = times(base, base);
  }
  return power;
}

// Python's remainder takes the divisor's sign, where C's takes the dividend's.
template <typename T>
TS_FUNCTION bool signs_differ(T rest, T divisor) {
  return rest != T(0) && (rest < T(0)) != (divisor < T(0));
}

template <typename T>
TS_FUNCTION T floor_quotient(T a, T b) {
  if (b == T(0)) return a / b;
  const T rest = TS_EXACT_MATH::fmod(a, b);
  const T quotient = (a - rest) / b - (signs_differ(rest, b) ? T(1) : T(0));
  if (quotient == T(0)) return TS_EXACT_MATH::copysign(T(0), a / b);
  const T below = TS_EXACT_MATH::floor(quotient);
  return quotient - below > T(0.5F) ? below + T(1) : below;
}

// The caller has refused a divisor of zero. Metal leaves % undefined for negative numbers.
TS_FUNCTION i64 whole_quotient(i64 a, i64 b, bool floored) {
  if (b == -1) return times(a, b);
  const i64 quotient = a / b;
  return floored && signs_differ(a - quotient * b, b) ? quotient - 1 : quotient;
}

template <typename Math>
TS_FUNCTION i64 apply_special(u32 op, i64 a, i64 b) {
  switch (op) {
    case kDivTrunc: return whole_quotient(a, b, false);
    case kDivFloor: return whole_quotient(a, b, true);
    case kRemainder: return i64(u64(a) - u64(times(whole_quotient(a, b, true), b)));
    case kPow: return integer_power(a, b);
    case kAnd: return a & b;
    case kOr: return a | b;
    case kXor: return a ^ b;
    case kAbs: return a < 0 ? times(a, i64(-1)) : a;
    default: return 1;  // kIsFinite
  }
}

template <typename Math, typename T>
TS_FUNCTION T apply_special(u32 op, T a, T b) {
  switch (op) {
    case kDiv: return a / b;
    case kDivTrunc: return TS_EXACT_MATH::trunc(a / b);
    case kDivFloor: return floor_quotient(a, b);
    case kRemainder: {
      const T rest = TS_EXACT_MATH::fmod(a, b);
      return signs_differ(rest, b) ? rest + b : rest;
    }
    case kPow: return TS_MATH::pow(a, b);
    case kAbs: return TS_EXACT_MATH::fabs(a);
    case kExp: return Math::exp(a);
    case kLog: return Math::log(a);
    case kSqrt: return TS_MATH::sqrt(a);
    case kSigmoid: return sigmoid_of<Math>(a);
    case kTanh: return Math::tanh(a);
    default: return a * T(0) == T(0) ? T(1) : T(0);  // kIsFinite
  }
}

template <typename Math, typename T>
TS_FUNCTION T apply(u32 op, T a, T b, T c) {
  switch (op) {
    case kAdd: return plus(a, times(b, c));
    case kMul: return times(a, b);
    case kMaximum: return larger(a, b);
    case kMinimum: return smaller(a, b);
    case kClamp: return smaller(larger(a, b), c);
    case kWhere: return a != T(0) ? b : c;
    case kEq: return a == b ? T(1) : T(0);
    case kNe: return a != b ? T(1) : T(0);
    case kLt: return a < b ? T(1) : T(0);
    case kLe: return a <= b ? T(1) : T(0);
    case kGt: return a > b ? T(1) : T(0);
    case kGe: return a >= b ? T(1) : T(0);
    default: return apply_special<Math>(op, a, b);
  }
}

template <typename T>
TS_FUNCTION T immediate(TS_CONSTANT MapArgs& args, u32 k) {
  return value_of(args.immediates[k], is_float_type(args.type) ? kFloat32 : kInt64, T(0));
}

template <typename T>
TS_FUNCTION void run_in(T /*domain*/, Operands operands, TS_CONSTANT MapArgs& args, Place place) {
  T inputs[3];
  for (u32 k = 1; k < 4; ++k) {
    inputs[k - 1] = args.types[k] == kImmediate
                        ? immediate<T>(args, k)
                        : load_value<T>(operands.base[k] + place.at[k], args.types[k]);
  }
  store_value(operands.base[0] + place.at[0], args.types[0],
              apply<LibraryMath>(args.op, inputs[0], inputs[1], inputs[2]));
}

}  // namespace tensorsmith_kernels
