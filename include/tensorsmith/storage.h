#pragma once

#include <cstdint>
#include <memory>

#include "tensorsmith/device.h"

namespace tensorsmith {

namespace detail {
class Memory;
}

/// A shared handle to untyped bytes on one device.
class Storage {
 public:
  /// Allocates uninitialised bytes.
  explicit Storage(std::int64_t nbytes = 0, Device device = {});

  std::int64_t nbytes() const;
  Device device() const;

  /// This storage if it is on `device` already, or else a copy there.
  Storage to(Device device, bool non_blocking = false) const;
  /// Overwrites every byte from a storage of the same size on any device.
  const Storage& copy_(const Storage& source, bool non_blocking = false) const;

  /// Whether both handles refer to the same storage.
  bool operator==(const Storage&) const = default;

  // For the library's own use.
  explicit Storage(std::shared_ptr<detail::Memory> memory) : memory_(std::move(memory)) {}
  detail::Memory& memory() const { return *memory_; }
  long use_count() const { return memory_.use_count(); }

 private:
  std::shared_ptr<detail::Memory> memory_;
};

}  // namespace tensorsmith
