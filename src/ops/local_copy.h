#pragma once

#include "tensorsmith/tensor.h"

namespace tensorsmith::detail {

/// Copies and casts between tensors of one device and one shape, which are not empty and do not
/// overlap.
void copy_locally(const Tensor& out, const Tensor& in);

/// An uninitialised tensor with a storage that just holds `layout`.
Tensor allocate_tensor(const Layout& layout, DType dtype, Device device, bool idle = false);

/// The real (0) or imaginary (1) halves of a complex tensor, as a view.
Tensor complex_part(const Tensor& tensor, int part);

}  // namespace tensorsmith::detail
