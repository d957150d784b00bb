#pragma once

#include <cstdint>

#include "kernels/copy.h"

namespace tensorsmith::detail::host {

/// Calls `visit` with a value of an unsigned type that is `width` bytes wide.
template <typename Visit>
void with_width(std::uint64_t width, const Visit& visit) {
  switch (width) {
    case 1: return visit(std::uint8_t{});
    case 2: return visit(std::uint16_t{});
    case 4: return visit(std::uint32_t{});
    case 8: return visit(std::uint64_t{});
    default: return visit(tensorsmith_kernels::Chunk{});
  }
}

}  // namespace tensorsmith::detail::host
