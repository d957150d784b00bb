#pragma once

#include <cstdint>
#include <optional>

#include "tensorsmith/device.h"

namespace tensorsmith {

/// The state of one device's allocator. Sizes are in bytes.
struct MemoryStats {
  std::uint64_t allocated_bytes = 0;  ///< held by live storages, rounded up to their blocks
  std::uint64_t reserved_bytes = 0;   ///< taken from the device: allocated plus cached
  std::uint64_t peak_allocated_bytes = 0;
  std::uint64_t peak_reserved_bytes = 0;
  std::uint64_t limit_bytes = 0;  ///< reserved_bytes never exceeds it
  std::uint64_t buffers = 0;      ///< device buffers now held
};

MemoryStats memory_stats(Device device);
void reset_peak_memory_stats(Device device);
/// Gives every unused buffer back to the device.
void empty_cache(Device device);
/// Caps reserved memory. Without a value, the device's default returns.
void set_memory_limit(Device device, std::optional<std::uint64_t> bytes);

}  // namespace tensorsmith
