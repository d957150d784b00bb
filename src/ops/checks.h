#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "tensorsmith/tensor.h"

namespace tensorsmith::detail {

/// Resolves a negative dimension. As in PyTorch, a scalar counts as having one.
std::int64_t wrap_dim(std::string_view operation, std::int64_t dim, std::int64_t rank);
/// Resolves each dimension, and refuses a repeated one.
Dims wrap_dims(std::string_view operation, const Dims& dims, std::int64_t rank);

struct Argument {
  std::string name;
  const Tensor* tensor;
};
/// Throws DeviceMismatchError, naming every argument that is not on the first one's device.
void check_same_device(std::string_view operation, const std::vector<Argument>& arguments);

/// Refuses a view in which two indices reach one element.
void check_writable(std::string_view operation, const Tensor& out);

}  // namespace tensorsmith::detail
