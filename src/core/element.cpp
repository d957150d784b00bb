#include "core/element.h"

#include <bit>
#include <cmath>
#include <cstring>
#include <limits>

#include "core/dtypes.h"
#include "core/text.h"
#include "kernels/number.h"
#include "tensorsmith/error.h"

static_assert(std::endian::native == std::endian::little, "tensorsmith needs a little-endian host");

namespace tensorsmith {

double Scalar::to_double() const {
  return std::visit([](auto value) { return static_cast<double>(std::real(value)); }, value_);
}

std::ostream& operator<<(std::ostream& out, const Scalar& scalar) {
  std::visit([&](auto value) { out << value; }, scalar.value());
  return out;
}

namespace detail {
namespace {

namespace k = tensorsmith_kernels;

double largest_finite(DType dtype) {
  switch (dtype) {
    case DType::Float32: return std::numeric_limits<float>::max();
    case DType::Float16: return 65504;
    case DType::BFloat16: return 0x1.fep127;
    case DType::Float8E4M3FN: return 448;
    case DType::Float8E4M3FNUZ: return 240;
    case DType::Float8E5M2:
    case DType::Float8E5M2FNUZ: return 57344;
    case DType::Float8E8M0FNU: return 0x1p127;
    default: return std::numeric_limits<double>::max();
  }
}

void check_float_range(std::string_view operation, const Scalar& value, DType dtype) {
  const double number = value.to_double();
  const double largest = largest_finite(dtype);
  const bool has_infinity = itemsize(dtype) > 1 || dtype == DType::Float8E5M2;
  const double least = dtype == DType::Float8E8M0FNU ? 0 : -largest;
  if ((number > largest || number < least) && !(std::isinf(number) && has_infinity)) {
    throw std::invalid_argument(text(operation, ": ", value, " is outside the range of ", dtype,
                                     ", ", least, " to ", largest));
  }
}

void check_integer_range(std::string_view operation, const Scalar& value, DType dtype) {
  const int bits = static_cast<int>(8 * itemsize(dtype)) - (is_signed_integer(dtype) ? 1 : 0);
  const std::uint64_t largest = ~std::uint64_t{0} >> (64 - bits);
  const std::int64_t least = is_signed_integer(dtype) ? -static_cast<std::int64_t>(largest) - 1 : 0;
  bool fits = false;
  if (const auto* small = std::get_if<std::int64_t>(&value.value())) {
    fits = *small < 0 ? *small >= least : static_cast<std::uint64_t>(*small) <= largest;
  } else if (const auto* large = std::get_if<std::uint64_t>(&value.value())) {
    fits = *large <= largest;
  } else {
    const double whole = std::trunc(value.to_double());
    fits = whole >= static_cast<double>(least) && whole < std::ldexp(1.0, bits);
  }
  if (!fits) {
    throw std::invalid_argument(text(operation, ": ", value, " is outside the range of ", dtype,
                                     ", ", least, " to ", largest));
  }
}

std::uint64_t encode_real(std::string_view operation, const Scalar& value, DType dtype) {
  if (is_integer(dtype)) check_integer_range(operation, value, dtype);
  if (is_floating_point(dtype)) check_float_range(operation, value, dtype);
  const std::uint32_t to = kernel_type(dtype);
  if (const auto* small = std::get_if<std::int64_t>(&value.value())) {
    return k::cast_bits(static_cast<std::uint64_t>(*small), k::kInt64, to);
  }
  if (const auto* large = std::get_if<std::uint64_t>(&value.value())) {
    return k::cast_bits(*large, k::kUInt64, to);
  }
  return k::cast_bits(std::bit_cast<std::uint64_t>(value.to_double()), k::kFloat64, to);
}

// Packed and quantized elements are handled as the integers that hold them.
DType carrier(DType dtype) {
  if (is_numeric(dtype)) return dtype;
  if (dtype == DType::QInt8) return DType::Int8;
  if (dtype == DType::QInt32) return DType::Int32;
  return itemsize(dtype) == 1 ? DType::UInt8 : DType::UInt16;
}

}  // namespace

ElementBytes encode(std::string_view operation, const Scalar& value, DType dtype) {
  const auto* complex = std::get_if<std::complex<double>>(&value.value());
  const double imaginary = complex != nullptr ? complex->imag() : 0;
  if (imaginary != 0 && !is_complex(dtype) && dtype != DType::Bool) {
    throw std::invalid_argument(
        text(operation, ": ", value, " has an imaginary part, which ", dtype, " cannot hold"));
  }
  if (dtype == DType::Float4E2M1FNx2 && value.to_double() != 0) {
    throw DTypeError(text(operation, ": an element of ", dtype, " packs two values, so only 0 can ",
                          "be written; use .view(uint8) to write its bits"));
  }
  const DType component = component_type(carrier(dtype));
  const auto width = static_cast<std::size_t>(itemsize(component));
  std::uint64_t bits = encode_real(operation, value, component);
  if (dtype == DType::Bool && imaginary != 0) bits = 1;
  ElementBytes bytes{};
  std::memcpy(bytes.data(), &bits, width);
  if (is_complex(dtype)) {
    bits = encode_real(operation, imaginary, component);
    std::memcpy(bytes.data() + width, &bits, width);
  }
  return bytes;
}

Scalar decode(const std::byte* element, DType dtype) {
  if (dtype == DType::Float4E2M1FNx2) {
    throw DTypeError(text("an element of ", dtype, " packs two values; read it as .view(uint8)"));
  }
  const DType component = component_type(carrier(dtype));
  const auto width = static_cast<std::size_t>(itemsize(component));
  const auto read = [&](std::size_t part, std::uint32_t as) {
    std::uint64_t bits = 0;
    std::memcpy(&bits, element + part * width, width);
    return k::cast_bits(bits, kernel_type(component), as);
  };
  if (dtype == DType::Bool) return read(0, k::kUInt64) != 0;
  if (is_signed_integer(component)) return static_cast<std::int64_t>(read(0, k::kInt64));
  if (is_integer(component)) return read(0, k::kUInt64);
  const auto real = std::bit_cast<double>(read(0, k::kFloat64));
  if (!is_complex(dtype)) return real;
  return std::complex<double>(real, std::bit_cast<double>(read(1, k::kFloat64)));
}

}  // namespace detail
}  // namespace tensorsmith
