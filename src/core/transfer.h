#pragma once

#include <cstdint>

#include "core/memory.h"

// Moves dense bytes between devices, with the host's help. Each call returns with its work done.
namespace tensorsmith::detail {

void write_from_host(Memory& out, std::uint64_t offset, const std::byte* in, std::uint64_t size);
void read_to_host(std::byte* out, Memory& in, std::uint64_t offset, std::uint64_t size);
void transfer(Memory& out, std::uint64_t out_offset, Memory& in, std::uint64_t in_offset,
              std::uint64_t size);

}  // namespace tensorsmith::detail
