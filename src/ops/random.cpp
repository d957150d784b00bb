#include <atomic>
#include <cmath>
#include <numbers>
#include <random>

#include "core/memory.h"
#include "core/parallel.h"
#include "core/text.h"
#include "tensorsmith/error.h"
#include "tensorsmith/factories.h"

namespace tensorsmith {

using namespace detail;

namespace {

constexpr std::uint64_t kGoldenGamma = 0x9e3779b97f4a7c15;

// SplitMix64: value n of a sequence needs no earlier one, so threads cannot change the result.
std::uint64_t mix(std::uint64_t state) {
  state = (state ^ (state >> 30)) * 0xbf58476d1ce4e5b9;
  state = (state ^ (state >> 27)) * 0x94d049bb133111eb;
  return state ^ (state >> 31);
}

std::atomic<std::uint64_t>& generator_state() {
  static std::atomic<std::uint64_t> state = mix(std::random_device()());
  return state;
}

// A multiple of 2^-digits below 1, which a float of that many digits holds exactly.
double uniform(std::uint64_t state, int digits) {
  return static_cast<double>(mix(state) >> (64 - digits)) /
         static_cast<double>(std::uint64_t{1} << digits);
}

int digits_of(std::string_view operation, DType dtype) {
  switch (dtype) {
    case DType::Float64: return 53;
    case DType::Float32: return 24;
    case DType::Float16: return 11;
    case DType::BFloat16: return 8;
    default:
      throw DTypeError(text(
          operation, ": the dtype must be float16, bfloat16, float32 or float64, not ", dtype));
  }
}

// `draw` may use the states `state` and `state + kGoldenGamma`.
template <typename Draw>
Tensor generate(const Dims& sizes, DType dtype, Device device, const Draw& draw) {
  if (device.type() == DeviceType::Meta) return empty(sizes, dtype, device);
  Runtime::of(device);
  const bool wide = dtype == DType::Float64;
  const Tensor values = empty(sizes, wide ? DType::Float64 : DType::Float32);
  std::byte* out = values.storage().memory().host();
  const std::uint64_t count = values.numel();
  const std::uint64_t first = generator_state().fetch_add(2 * count * kGoldenGamma);
  parallel_for(count, 1 << 14, [&](std::uint64_t begin, std::uint64_t end) {
    for (std::uint64_t i = begin; i < end; ++i) {
      const double value = draw(first + 2 * i * kGoldenGamma);
      if (wide) {
        reinterpret_cast<double*>(out)[i] = value;
      } else {
        reinterpret_cast<float*>(out)[i] = static_cast<float>(value);
      }
    }
  });
  return values.to(dtype).to(device);
}

}  // namespace

void manual_seed(std::uint64_t seed) { generator_state() = mix(seed + kGoldenGamma); }

Tensor rand(const Dims& sizes, DType dtype, Device device) {
  const int digits = digits_of("rand", dtype);
  return generate(sizes, dtype, device,
                  [&](std::uint64_t state) { return uniform(state, digits); });
}

Tensor randn(const Dims& sizes, DType dtype, Device device) {
  digits_of("randn", dtype);
  return generate(sizes, dtype, device, [](std::uint64_t state) {
    const double radius = std::sqrt(-2 * std::log(1 - uniform(state, 53)));
    return radius * std::cos(2 * std::numbers::pi * uniform(state + kGoldenGamma, 53));
  });
}

}  // namespace tensorsmith
