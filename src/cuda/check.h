#pragma once

#include <cuda_runtime_api.h>

#include "core/text.h"
#include "tensorsmith/error.h"

namespace tensorsmith::detail::cuda {

inline void check(cudaError_t status, const char* action) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // Clears it, unless the context is lost.
  const std::string message = text("CUDA could not ", action, ": ", cudaGetErrorString(status));
  if (status == cudaErrorMemoryAllocation) {
    throw OutOfMemoryError(message + "; free some tensors and call empty_cache");
  }
  throw Error(message + "; after a fault on the GPU, restart the process");
}

/// Makes a device current for a scope, as other libraries on the thread rely on theirs.
class DeviceGuard {
 public:
  explicit DeviceGuard(int index) : index_(index) {
    cudaGetDevice(&previous_);
    if (previous_ != index_) cudaSetDevice(index_);
  }
  ~DeviceGuard() {
    if (previous_ != index_) cudaSetDevice(previous_);
  }
  DeviceGuard(const DeviceGuard&) = delete;
  DeviceGuard& operator=(const DeviceGuard&) = delete;

 private:
  int index_;
  int previous_ = -1;
};

}  // namespace tensorsmith::detail::cuda
