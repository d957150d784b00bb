#include "host/magnitude.h"

#include <algorithm>
#include <array>
#include <limits>

#include "host/cast.h"
#include "host/simd.h"
#include "kernels/number.h"

namespace tensorsmith::detail::host {
namespace {

using namespace tensorsmith_kernels;

// Without their signs, floats order as the integers that they are made of.
template <typename Bits>
double largest_below(Bits infinity, const void* in, u32 type, u64 count) {
  Bits largest = 0;
  vectorised([=, result = &largest] {
    const auto* elements = static_cast<const Bits*>(in);
    Bits found = 0;
    for (u64 i = 0; i < count; ++i) {
      const auto magnitude = static_cast<Bits>(elements[i] & std::numeric_limits<Bits>::max());
      found =
          std::max(found, static_cast<Bits>(magnitude & -static_cast<Bits>(magnitude < infinity)));
    }
    *result = found;
  });
  double value = 0;
  cast_dense(&value, kFloat64, &largest, type, 1);
  return value;
}

}  // namespace

double largest_finite(const void* in, u32 type, u64 count) {
  switch (type) {
    case kFloat16: return largest_below<std::int16_t>(0x7c00, in, type, count);
    case kBFloat16: return largest_below<std::int16_t>(0x7f80, in, type, count);
    case kFloat32: return largest_below<i32>(kFloatInfinity, in, type, count);
    case kFloat64: return largest_below<i64>(0x7ff0'0000'0000'0000, in, type, count);
    default: break;
  }
  std::array<float, 1024> floats{};
  double largest = 0;
  for (u64 at = 0; at < count; at += floats.size()) {
    const u64 size = std::min<u64>(floats.size(), count - at);
    cast_dense(floats.data(), kFloat32, static_cast<const u8*>(in) + at * width_of(type), type,
               size);
    largest = std::max(largest, largest_finite(floats.data(), kFloat32, size));
  }
  return largest;
}

}  // namespace tensorsmith::detail::host
