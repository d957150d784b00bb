#pragma once

#include <atomic>
#include <memory>
#include <span>

#include "core/allocator.h"
#include "core/backend.h"
#include "core/scheduler.h"
#include "tensorsmith/device.h"

namespace tensorsmith::detail {

/// Everything that belongs to one open device. It is never destroyed, so a process can exit, and
/// static tensors can die, with work in flight.
class Runtime {
 public:
  /// Opens the device on first use. Throws DeviceUnavailableError.
  static Runtime& of(Device device);

  /// Whether this is a GPU that the process inherited through fork(), and so must not touch.
  bool is_inherited() const;
  void check_not_inherited() const;

  /// Calls `encode` with the queue of this thread's current stream.
  template <typename Encode>
  void enqueue(std::span<const Access> accesses, const Encode& encode) {
    if (inline_queue_) {
      encode(*inline_queue_);
    } else {
      scheduler.enqueue(current_stream(), accesses, encode);
    }
  }

  std::uint32_t& current_stream() const;

  const Device device;
  const std::unique_ptr<Backend> backend;
  const Traits traits;
  Scheduler scheduler;
  Allocator allocator;
  std::atomic<std::uint32_t> streams_taken = 0;
  std::atomic<std::uint64_t> byte_fills = 0;
  std::atomic<std::uint64_t> kernel_fills = 0;
  std::atomic<std::uint64_t> byte_copies = 0;
  std::atomic<std::uint64_t> kernel_copies = 0;

 private:
  Runtime(Device device, std::unique_ptr<Backend> opened);

  std::unique_ptr<Queue> inline_queue_;
};

/// For tests, before any device of that type is opened.
void replace_driver(DeviceType type, Driver driver);

/// Why the device cannot be used, or nothing if it can.
std::optional<std::string> why_unavailable(Device device);

}  // namespace tensorsmith::detail
