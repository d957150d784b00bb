#pragma once

#include <cstdint>

#include "tensorsmith/tensor.h"

// Hands a tensor's memory to the caller's own kernels. Each function first waits for the work that
// tensorsmith has queued on the storage. Keep the tensor alive while the memory is in use, and
// finish your own work before tensorsmith touches the tensor again.
namespace tensorsmith {

struct MetalBuffer {
  void* buffer;          ///< `(__bridge id<MTLBuffer>)buffer`; null for an empty storage
  std::uint64_t offset;  ///< of the tensor's first element in the buffer, in bytes
};

/// The Shared buffer of an mps tensor. No other storage of ours lies in it.
MetalBuffer metal_buffer(const Tensor& tensor);
/// The device address of a cuda tensor's first element.
void* cuda_pointer(const Tensor& tensor);
/// The address of a cpu tensor's first element.
void* cpu_pointer(const Tensor& tensor);

}  // namespace tensorsmith
