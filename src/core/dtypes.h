#pragma once

#include <cstdint>

#include "tensorsmith/dtype.h"

namespace tensorsmith::detail {

inline constexpr int kDTypeCount = static_cast<int>(DType::UInt7) + 1;

/// Whether elements are numbers that can be cast, rather than packed or quantized bits.
constexpr bool is_numeric(DType dtype) { return dtype <= DType::Complex128; }
/// Bool is not an integer here.
constexpr bool is_integer(DType dtype) { return dtype >= DType::UInt8 && dtype <= DType::UInt64; }
constexpr bool is_signed_integer(DType dtype) {
  return dtype >= DType::Int8 && dtype <= DType::Int64;
}
/// The number by which src/kernels knows a real dtype.
constexpr std::uint32_t kernel_type(DType dtype) { return static_cast<std::uint32_t>(dtype); }

/// The type of each half of a complex element; any other dtype is its own.
DType component_type(DType dtype);
/// The dtype of a result, by PyTorch's rules. Throws DTypeError where PyTorch has none.
DType promote(DType a, DType b);

}  // namespace tensorsmith::detail
