// Regrouping and cutting walks for a GPU.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <utility>

#include "kernels/walk.h"

namespace tensorsmith::detail::gpu {

using tensorsmith_kernels::Walk;

/// Each operand's element size, or 0 if the kernel does not read or write it in packs.
using Widths = std::array<std::uint64_t, tensorsmith_kernels::kMaxOperands>;

struct Packing {
  Walk packs;
  Walk rest;  ///< the elements after the last whole pack, if its count is not 0
};

/// Groups the first dimension by `count`, if every pack is then dense and aligned.
std::optional<Packing> pack(const Walk& walk, std::uint64_t count, const Widths& widths);
/// Whether the operand is at a multiple of 16 wherever the first dimension begins.
bool has_aligned_runs(const Walk& walk, std::uint32_t operand);

/// Two walks with the same items, if this one has over `most_items` or reaches beyond 32 bits.
std::optional<std::pair<Walk, Walk>> halve(const Walk& walk, std::uint64_t most_items);

}  // namespace tensorsmith::detail::gpu
