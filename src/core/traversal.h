#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <span>
#include <vector>

#include "core/backend.h"
#include "tensorsmith/tensor.h"

namespace tensorsmith::detail {

/// Where a tensor's first element lies.
Address address_of(const Tensor& tensor);
/// Whether the byte ranges that two tensors of one device span have a byte in common.
bool may_share_bytes(const Tensor& a, const Tensor& b);

/// A joint pass over tensors of one shape, in bytes: the step from layouts to a kernel's Walk.
struct Traversal {
  using PerOperand = std::array<std::uint64_t, kernels::kMaxOperands>;
  struct Axis {
    std::uint64_t size;
    PerOperand strides;
  };

  /// Orders the axes by the first tensor's strides and merges those that all tensors allow.
  /// The tensors are not empty, and any but the first may be null.
  explicit Traversal(std::span<const Tensor* const> tensors);
  /// Takes the axes as given, from each tensor's first element.
  Traversal(std::span<const Tensor* const> tensors, std::vector<Axis> given);

  /// The largest power of two up to 16 that divides where each run along axis `first_axis - 1`
  /// begins, in every operand.
  std::uint64_t alignment(std::size_t first_axis) const;
  /// Calls `launch` once, or, with more axes than a Walk holds, once per outer position.
  void for_each_walk(const std::function<void(const kernels::Walk&)>& launch) const;

  std::vector<Axis> axes;  ///< the fastest first; none has size 1
  PerOperand offsets{};
};

}  // namespace tensorsmith::detail
