#pragma once

#include <cstdint>

namespace tensorsmith::detail::host {

/// The largest absolute value among the finite ones of adjacent elements, or 0. `type` is
/// src/kernels'.
double largest_finite(const void* in, std::uint32_t type, std::uint64_t count);

}  // namespace tensorsmith::detail::host
