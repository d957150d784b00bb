#pragma once

#include <cstdint>
#include <vector>

#include "tensorsmith/tensor.h"

namespace tensorsmith {

Tensor empty(const Dims& sizes, DType dtype = DType::Float32, Device device = {});
Tensor zeros(const Dims& sizes, DType dtype = DType::Float32, Device device = {});
Tensor ones(const Dims& sizes, DType dtype = DType::Float32, Device device = {});
Tensor full(const Dims& sizes, const Scalar& value, DType dtype = DType::Float32,
            Device device = {});
/// `start`, `start + step`, ... up to but excluding `end`.
Tensor arange(const Scalar& start, const Scalar& end, const Scalar& step, DType dtype,
              Device device = {});
/// Copies row-major elements from host memory.
Tensor from_host(const void* data, const Dims& sizes, DType dtype, Device device = {});

/// Restarts the random sequence. A seed gives the same values on every device.
void manual_seed(std::uint64_t seed);
/// Uniform in [0, 1).
Tensor rand(const Dims& sizes, DType dtype = DType::Float32, Device device = {});
/// Normal with mean 0 and variance 1.
Tensor randn(const Dims& sizes, DType dtype = DType::Float32, Device device = {});

/// Joins tensors along an existing dimension.
Tensor cat(const std::vector<Tensor>& tensors, std::int64_t dim = 0);
/// Joins tensors of one shape along a new dimension.
Tensor stack(const std::vector<Tensor>& tensors, std::int64_t dim = 0);

}  // namespace tensorsmith
