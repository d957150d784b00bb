#include "gpu/walks.h"

namespace tensorsmith::detail::gpu {
namespace {

using namespace tensorsmith_kernels;

// The positions from `first` up to `last` along dimension `d`.
Walk slice(Walk walk, u64 d, u64 first, u64 last) {
  walk.count = walk.count / walk.sizes[d] * (last - first);
  walk.sizes[d] = last - first;
  for (u32 k = 0; k < kMaxOperands; ++k) walk.offsets[k] += first * walk.strides[k][d];
  return walk;
}

std::optional<u64> dimension_to_halve(const Walk& walk, u64 most_items) {
  if (walk.count > most_items) {
    u64 outermost = walk.rank - 1;
    while (walk.sizes[outermost] == 1) --outermost;
    return outermost;
  }
  for (const auto& strides : walk.strides) {
    const auto reach_along = [&](u64 d) { return (walk.sizes[d] - 1) * strides[d]; };
    u64 reach = 0;
    u64 farthest = 0;
    for (u64 d = 0; d < walk.rank; ++d) {
      reach += reach_along(d);
      if (reach_along(d) > reach_along(farthest)) farthest = d;
    }
    if (reach > UINT32_MAX) return farthest;
  }
  return std::nullopt;
}

}  // namespace

bool has_aligned_runs(const Walk& walk, u32 operand) {
  u64 positions = walk.offsets[operand];
  for (u64 d = 1; d < walk.rank; ++d) positions |= walk.strides[operand][d];
  return positions % sizeof(Chunk) == 0;
}

std::optional<Packing> pack(const Walk& walk, u64 count, const Widths& widths) {
  const u64 whole = walk.sizes[0] - walk.sizes[0] % count;
  if (whole == 0) return std::nullopt;
  for (u32 k = 0; k < kMaxOperands; ++k) {
    if (widths[k] != 0 && (walk.strides[k][0] != widths[k] || !has_aligned_runs(walk, k))) {
      return std::nullopt;
    }
  }
  Packing packing{slice(walk, 0, 0, whole), slice(walk, 0, whole, walk.sizes[0])};
  packing.packs.sizes[0] /= count;
  packing.packs.count /= count;
  for (auto& strides : packing.packs.strides) strides[0] *= count;
  return packing;
}

std::optional<std::pair<Walk, Walk>> halve(const Walk& walk, u64 most_items) {
  const std::optional<u64> d = dimension_to_halve(walk, most_items);
  if (!d) return std::nullopt;
  const u64 size = walk.sizes[*d];
  return std::pair(slice(walk, *d, 0, size / 2), slice(walk, *d, size / 2, size));
}

}  // namespace tensorsmith::detail::gpu
