#pragma once

#include <cuda_runtime_api.h>

#include "core/backend.h"

// Each launches on the current device and leaves errors for cudaGetLastError.
namespace tensorsmith::detail::cuda {

void fill(cudaStream_t stream, const kernels::FillArgs& args);
void copy(cudaStream_t stream, const kernels::CopyArgs& args);
void transpose(cudaStream_t stream, const kernels::TransposeArgs& args);
void compute(cudaStream_t stream, const ComputeArgs& args);

inline constexpr std::uint32_t kTileEdge = 64;

}  // namespace tensorsmith::detail::cuda
