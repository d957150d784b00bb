#pragma once

#include <cstdint>
#include <iosfwd>
#include <string_view>

namespace tensorsmith {

/// Every element type that PyTorch can name in a checkpoint.
enum class DType : std::uint8_t {
  // clang-format off
  Bool, UInt8, Int8, Int16, Int32, Int64, UInt16, UInt32, UInt64,
  Float32, Float64, Float16, BFloat16,
  Float8E4M3FN, Float8E5M2, Float8E4M3FNUZ, Float8E5M2FNUZ, Float8E8M0FNU,
  Complex32, Complex64, Complex128,
  // The rest can be held, viewed and copied, but not cast.
  Float4E2M1FNx2, Bits8, Bits16, Bits1x8, Bits2x4, Bits4x2,
  QInt8, QUInt8, QInt32, QUInt4x2, QUInt2x4,
  Int1, Int2, Int3, Int4, Int5, Int6, Int7, UInt1, UInt2, UInt3, UInt4, UInt5, UInt6, UInt7,
  // clang-format on
};

/// PyTorch's name for the type, such as "float32".
std::string_view name(DType dtype);
/// The size of one element in bytes.
std::int64_t itemsize(DType dtype);
bool is_floating_point(DType dtype);
bool is_complex(DType dtype);

std::ostream& operator<<(std::ostream& out, DType dtype);

}  // namespace tensorsmith
