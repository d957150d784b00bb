#pragma once

#include <utility>

#include "tensorsmith/ops.h"

namespace tensorsmith::detail {

/// Where `input` holds its extreme, which is NaN if it has one. `best` broadcasts to it.
inline Tensor holds_extreme(const Tensor& input, const Tensor& best) {
  return bitwise_or(eq(input, best), ne(input, input));
}

/// The largest or smallest values along a dimension, and their first positions.
std::pair<Tensor, Tensor> extremes_along(bool largest, const Tensor& input, std::int64_t dim,
                                         bool keepdim);

}  // namespace tensorsmith::detail
