#pragma once

#include <cuda_runtime_api.h>

#include <memory>
#include <mutex>
#include <vector>

#include "core/backend.h"

namespace tensorsmith::detail::cuda {

/// Lends lanes, and keeps their pinned memory for the next borrower, as pinning is slow.
class LanePool {
 public:
  explicit LanePool(int device) : device_(device) {}
  std::unique_ptr<Lane> lend();

 private:
  struct Slots;
  class PooledLane;

  int device_;
  std::mutex mutex_;
  // One for all lanes, which measured faster than one each.
  cudaStream_t stream_ = nullptr;
  std::vector<std::shared_ptr<Slots>> idle_;
};

}  // namespace tensorsmith::detail::cuda
