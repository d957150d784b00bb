#pragma once

#include <cstdint>

namespace tensorsmith::detail {

/// A place in device memory. Where memory is one flat space, `buffer` is null and `offset` is the
/// address, so that alignment and overlap are always read from `offset`.
struct Address {
  void* buffer = nullptr;
  std::uint64_t offset = 0;

  Address operator+(std::uint64_t bytes) const { return {buffer, offset + bytes}; }
};

template <typename T = std::uint8_t>
T* flat_pointer(std::uint64_t offset) {
  return reinterpret_cast<T*>(offset);  // NOLINT(performance-no-int-to-ptr)
}

inline Address flat_address(const void* pointer) {
  return {nullptr, reinterpret_cast<std::uintptr_t>(pointer)};
}

}  // namespace tensorsmith::detail
