#pragma once

#include <cmath>
#include <limits>

#include "core/backend.h"

namespace tensorsmith::detail::cpu {

/// float32 functions with no branches or calls, so that loops over them vectorise. Each is within
/// 3 units in the last place.
struct VectorMath {
  // e^x = 2^n e^r, with |r| at most ln(2) / 2.
  static TS_FUNCTION float exp(float x) {
    constexpr float kRounder = 0x1.8p23F;
    x = x < -104 ? -104 : x;
    x = x > 89 ? 89 : x;
    const float shifted = std::fma(x, 1.44269504F, kRounder);
    const float n = shifted - kRounder;
    const float r = std::fma(n, -kLn2Low, std::fma(n, -kLn2High, x));
    const float series =
        polynomial(r, 1, 1, 1.0F / 2, 1.0F / 6, 1.0F / 24, 1.0F / 120, 1.0F / 720, 1.0F / 5040);
    // Two factors, since 2^n alone can overflow or be subnormal.
    const auto whole = static_cast<std::int32_t>(bits(shifted) - bits(kRounder));
    return series * power_of_two(whole >> 1) * power_of_two(whole - (whole >> 1));
  }

  // log(2^n m) = n ln(2) + 2 atanh(s), with m near 1 and s = (m - 1) / (m + 1).
  static TS_FUNCTION float log(float x) {
    constexpr float kInfinity = std::numeric_limits<float>::infinity();
    const bool subnormal = x < std::numeric_limits<float>::min();
    const std::uint32_t scaled = bits(x * (subnormal ? 0x1p23F : 1.0F));
    const std::uint32_t exponent = (scaled - bits(0.70710678F)) & 0xff800000;
    const float m = kernels::float_of(scaled - exponent);
    const float n =
        static_cast<float>(static_cast<std::int32_t>(exponent) >> 23) - (subnormal ? 23.0F : 0.0F);
    const float s = (m - 1) / (m + 1);
    const float rest = s * s * polynomial(s * s, 2.0F / 3, 2.0F / 5, 2.0F / 7, 2.0F / 9);
    float result = std::fma(n, kLn2High, std::fma(n, kLn2Low, std::fma(s, rest - (m - 1), m - 1)));
    result = x < kInfinity ? result : x;
    result = x == 0 ? -kInfinity : result;
    return x < 0 ? std::numeric_limits<float>::quiet_NaN() : result;
  }

  static TS_FUNCTION float tanh(float x) {
    const float size = std::fabs(x);
    const float far = 1 - 2 / (exp(2 * size) + 1);
    // Near zero that cancels, and the series takes over.
    const float rest = x * x *
                       polynomial(x * x, -1.0F / 3, 2.0F / 15, -17.0F / 315, 62.0F / 2835,
                                  -1382.0F / 155925, 21844.0F / 6081075);
    return std::copysign(size < 0.5F ? std::fma(size, rest, size) : far, x);
  }

 private:
  static constexpr float kLn2High = 0.693359375F;
  static constexpr float kLn2Low = -2.12194440e-4F;

  static TS_FUNCTION std::uint32_t bits(float value) { return kernels::bits_of(value); }
  static TS_FUNCTION float power_of_two(std::int32_t n) {
    return kernels::float_of(static_cast<std::uint32_t>(n + 127) << 23);
  }

  template <typename... Higher>
  static TS_FUNCTION float polynomial(float x, float constant, Higher... higher) {
    if constexpr (sizeof...(higher) == 0) {
      return constant;
    } else {
      return std::fma(polynomial(x, higher...), x, constant);
    }
  }
};

}  // namespace tensorsmith::detail::cpu
