#include "cuda/pinned_memory.h"

#include <sys/mman.h>

#include "core/checked.h"
#include "core/parallel.h"
#include "cuda/check.h"
#include "cuda/device_guard.h"

namespace tensorsmith::detail::cuda {

PinnedMemory::PinnedMemory(int device, std::uint64_t size)
    : device_(device), buffer_(host_->allocate(size).value_or(Buffer())) {
  if (data() == nullptr) throw std::bad_alloc();
  madvise(data(), size, MADV_DONTFORK);
  // Clearing the pages is most of the cost, and the driver would do it on one thread.
  parallel_for(size / kHugePage, 1, [&](std::uint64_t begin, std::uint64_t end) {
    for (std::uint64_t page = begin; page < end; ++page) data()[page * kHugePage] = {};
  });
  const DeviceGuard guard(device_);
  void* mapped = nullptr;
  cudaError_t status = cudaHostRegister(data(), size, cudaHostRegisterMapped);
  if (status == cudaSuccess) {
    status = cudaHostGetDevicePointer(&mapped, data(), 0);
    if (status != cudaSuccess) cudaHostUnregister(data());
  }
  if (status != cudaSuccess) host_->release(buffer_);
  check(status, "pin host memory");
  mapped_ = static_cast<std::byte*>(mapped);
}

PinnedMemory::~PinnedMemory() {
  const DeviceGuard guard(device_);
  cudaHostUnregister(data());
  host_->release(buffer_);
}

}  // namespace tensorsmith::detail::cuda
