#pragma once

#include <cuda_runtime_api.h>

#include "gpu/plan.h"

// Each launches on the current device and leaves errors for cudaGetLastError.
namespace tensorsmith::detail::cuda {

void fill(cudaStream_t stream, const kernels::FillArgs& args);
void copy(cudaStream_t stream, const kernels::CopyArgs& args);
void transpose(cudaStream_t stream, const kernels::TransposeArgs& args);
void compute(cudaStream_t stream, const ComputeArgs& args);

using Launcher = void (*)(cudaStream_t, const kernels::Operands&, const gpu::Work&);
void launch_kernels(cudaStream_t stream, const kernels::Operands& operands, const gpu::Work& work);
/// What the functions above launch through. tests/metal_on_cuda puts the Metal shaders here.
void set_launcher(Launcher launcher);

}  // namespace tensorsmith::detail::cuda
