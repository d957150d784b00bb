#pragma once

#include <algorithm>
#include <cstdint>

#include "core/checked.h"

namespace tensorsmith::detail {

/// Cuts a byte fill or copy into pieces: Metal silently mishandles single blits from 4 GiB on.
template <typename Visit>
void for_each_byte_range(std::uint64_t size, const Visit& visit) {
  constexpr std::uint64_t kPiece = 2 * kGiB;
  for (std::uint64_t at = 0; at < size; at += kPiece) visit(at, std::min(kPiece, size - at));
}

}  // namespace tensorsmith::detail
