#pragma once

#include "tensorsmith/tensor.h"

namespace tensorsmith::detail {

/// The gradient of index_select: zeros of `shape`, with each row of `rows` added at its index.
Tensor scatter_rows(const Tensor& rows, std::int64_t dim, const Tensor& index, const Dims& shape);

}  // namespace tensorsmith::detail
