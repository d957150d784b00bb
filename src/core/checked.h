#pragma once

#include <cstdint>
#include <stdexcept>

#include "core/text.h"

namespace tensorsmith::detail {

[[noreturn]] inline void throw_overflow(std::int64_t a, char operation, std::int64_t b) {
  throw std::invalid_argument(
      text("a size, stride or offset is too large: ", a, ' ', operation, ' ', b, " exceeds 2^63"));
}

inline std::int64_t checked_add(std::int64_t a, std::int64_t b) {
  std::int64_t sum = 0;
  if (__builtin_add_overflow(a, b, &sum)) throw_overflow(a, '+', b);
  return sum;
}

inline std::int64_t checked_mul(std::int64_t a, std::int64_t b) {
  std::int64_t product = 0;
  if (__builtin_mul_overflow(a, b, &product)) throw_overflow(a, '*', b);
  return product;
}

constexpr std::uint64_t ceil_div(std::uint64_t value, std::uint64_t unit) {
  return value / unit + (value % unit != 0 ? 1 : 0);
}

constexpr std::uint64_t round_up(std::uint64_t value, std::uint64_t unit) {
  return ceil_div(value, unit) * unit;
}

inline constexpr std::uint64_t kKiB = 1024;
inline constexpr std::uint64_t kMiB = 1024 * kKiB;
inline constexpr std::uint64_t kHugePage = 2 * kMiB;
inline constexpr std::uint64_t kGiB = 1024 * kMiB;

}  // namespace tensorsmith::detail
