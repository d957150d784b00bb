#pragma once

#include <cuda_runtime_api.h>

#include "core/routines.h"

namespace tensorsmith::detail::cuda {

/// One stream's cuBLAS handle, made on first use.
class Cublas {
 public:
  explicit Cublas(cudaStream_t stream) : stream_(stream) {}

  /// Throws if the call is one for cuBLAS and the library is absent.
  static bool offers(const Call& call);
  void multiply(const Call& call);

 private:
  cudaStream_t stream_;
  void* handle_ = nullptr;
};

}  // namespace tensorsmith::detail::cuda
