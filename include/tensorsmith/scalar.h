#pragma once

#include <complex>
#include <concepts>
#include <cstdint>
#include <iosfwd>
#include <variant>

namespace tensorsmith {

/// One number of any kind, held exactly.
class Scalar {
 public:
  /// `std::uint64_t` is used only for values that `std::int64_t` cannot hold.
  using Value = std::variant<bool, std::int64_t, std::uint64_t, double, std::complex<double>>;

  Scalar(bool value) : value_(value) {}
  template <std::signed_integral T>
  Scalar(T value) : value_(static_cast<std::int64_t>(value)) {}
  template <std::unsigned_integral T>
  Scalar(T value) : value_(static_cast<std::int64_t>(value)) {
    if (static_cast<std::int64_t>(value) < 0) value_ = static_cast<std::uint64_t>(value);
  }
  Scalar(double value) : value_(value) {}
  Scalar(std::complex<double> value) : value_(value) {}

  const Value& value() const { return value_; }
  /// The value, or its real part, as the nearest double.
  double to_double() const;

 private:
  Value value_;
};

std::ostream& operator<<(std::ostream& out, const Scalar& scalar);

}  // namespace tensorsmith
