#pragma once

#include <array>
#include <cstddef>
#include <string_view>

#include "tensorsmith/dtype.h"
#include "tensorsmith/scalar.h"

namespace tensorsmith::detail {

/// The bytes of one element, followed by zeros.
using ElementBytes = std::array<std::byte, 16>;

/// Throws, in the name of `operation`, if the value lies outside the dtype's range.
ElementBytes encode(std::string_view operation, const Scalar& value, DType dtype);
Scalar decode(const std::byte* element, DType dtype);

}  // namespace tensorsmith::detail
