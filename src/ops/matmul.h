#pragma once

#include "tensorsmith/tensor.h"

namespace tensorsmith::detail {

/// Writes or adds the product of matrices, or of batches of them, to `out`, which is contiguous and
/// shares no byte with them. All three have one dtype and one rank.
void multiply_into(const Tensor& out, const Tensor& a, const Tensor& b, bool accumulate);

/// A matrix whose rows are the tensor's last dimension.
inline Tensor as_rows(const Tensor& tensor) {
  return tensor.dim() == 1 ? tensor.unsqueeze(0) : tensor.flatten(0, -2);
}

}  // namespace tensorsmith::detail
