#pragma once

#include <cuda_runtime_api.h>

#include "core/text.h"
#include "tensorsmith/error.h"

namespace tensorsmith::detail::cuda {

/// Whether a launch failed because this build has no code that the GPU and its driver can run.
inline bool lacks_code(cudaError_t status) {
  return status == cudaErrorNoKernelImageForDevice || status == cudaErrorUnsupportedPtxVersion ||
         status == cudaErrorJitCompilerNotFound || status == cudaErrorJitCompilationDisabled ||
         status == cudaErrorInvalidPtx || status == cudaErrorInvalidKernelImage ||
         status == cudaErrorInvalidDeviceFunction;
}

inline void check(cudaError_t status, const char* action) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // Clears it, unless the context is lost.
  const std::string message = text("CUDA could not ", action, ": ", cudaGetErrorString(status));
  if (status == cudaErrorMemoryAllocation) {
    throw OutOfMemoryError(message + "; free some tensors and call empty_cache");
  }
  if (lacks_code(status)) {
    throw Error(
        message +
        "; update the driver, or build tensorsmith with this GPU in CMAKE_CUDA_ARCHITECTURES");
  }
  throw Error(message + "; after a fault on the GPU, restart the process");
}

}  // namespace tensorsmith::detail::cuda
