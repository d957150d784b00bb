#include "core/allocator.h"

#include <algorithm>
#include <bit>
#include <utility>

#include "core/checked.h"
#include "core/text.h"
#include "tensorsmith/error.h"

namespace tensorsmith::detail {
namespace {

constexpr std::uint64_t kSmallestBlock = 256;
constexpr std::uint64_t kLargestPacked = kMiB;
constexpr std::uint64_t kSlabSize = 2 * kMiB;
constexpr std::uint64_t kLargeGranule = 64 * kKiB;
constexpr std::uint64_t kCacheAllowance = 256 * kMiB;
constexpr std::size_t kIdleProbes = 4;

void merge_into(Uses& all, const Uses& more) {
  all.others.push_back(more.write);
  all.others.insert(all.others.end(), more.others.begin(), more.others.end());
}

}  // namespace

Allocator::Allocator(Device device, Backend& backend, Scheduler& scheduler)
    : device_(device), backend_(backend), scheduler_(scheduler), traits_(backend.traits()) {
  stats_.limit_bytes = traits_.memory_limit;
}

// Four classes to each doubling waste at most a fifth of a packed block.
std::uint64_t Allocator::block_size_for(std::uint64_t size) const {
  if (!traits_.asynchronous) return size;
  if (size > kLargestPacked)
    return std::min(round_up(size, kLargeGranule), traits_.max_buffer_size);
  return round_up(size, std::max(kSmallestBlock, std::bit_floor(size) / 4));
}

Block Allocator::allocate(std::uint64_t size, bool idle) {
  if (size > traits_.max_buffer_size) {
    throw OutOfMemoryError(text("cannot allocate ", ByteSize{size}, " on ", device_,
                                ": one buffer there holds at most ",
                                ByteSize{traits_.max_buffer_size},
                                "; split the tensor, or use a smaller dtype or another device"));
  }
  const std::uint64_t block_size = block_size_for(size);
  std::unique_lock lock(mutex_);
  if (auto block = take_cached(block_size, idle)) return hand_out(std::move(*block));
  if (auto block = carve(block_size)) return hand_out(std::move(*block));

  // The cache may hold half as much again as was ever in use at once, within the device's advice.
  const std::uint64_t need = std::max(most_allocated_, stats_.allocated_bytes + block_size);
  const std::uint64_t budget = std::min(traits_.advised_memory, need + need / 2 + kCacheAllowance);
  shrink_to(lock, budget - std::min(budget, block_size));

  Block block;
  if (grow(lock, block_size, block)) return hand_out(std::move(block));
  shrink_to(lock, 0);
  if (grow(lock, block_size, block)) return hand_out(std::move(block));
  if (auto busy = take_cached(block_size, false)) return hand_out(std::move(*busy));
  throw OutOfMemoryError(text("cannot allocate ", ByteSize{size}, " on ", device_, ": ",
                              ByteSize{stats_.allocated_bytes}, " in use (",
                              ByteSize{stats_.reserved_bytes}, " reserved), limit ",
                              ByteSize{stats_.limit_bytes},
                              "; free some tensors, or use a smaller dtype or another device"));
}

Block Allocator::hand_out(Block block) {
  if (block.segment->live++ == 0) in_use_.splice(in_use_.end(), unused_, block.segment);
  stats_.allocated_bytes += block.segment->block_size;
  stats_.peak_allocated_bytes = std::max(stats_.peak_allocated_bytes, stats_.allocated_bytes);
  most_allocated_ = std::max(most_allocated_, stats_.allocated_bytes);
  return block;
}

std::optional<Block> Allocator::take_cached(std::uint64_t block_size, bool idle) {
  const std::uint64_t largest = block_size + (block_size > kLargestPacked ? block_size / 4 : 0);
  for (auto it = cached_.lower_bound(block_size); it != cached_.end() && it->first <= largest;
       ++it) {
    std::deque<Block>& blocks = it->second;
    if (blocks.empty()) continue;
    auto chosen = blocks.end() - 1;
    if (idle) {
      // The blocks freed first are the likeliest to be finished with.
      const auto end = blocks.begin() + std::ptrdiff_t(std::min(blocks.size(), kIdleProbes));
      chosen = std::find_if(blocks.begin(), end,
                            [&](const Block& block) { return scheduler_.is_idle(block.uses); });
      if (chosen == end) continue;
    }
    Block block = std::move(*chosen);
    blocks.erase(chosen);
    return block;
  }
  return std::nullopt;
}

std::optional<Block> Allocator::carve(std::uint64_t block_size) {
  const auto found = uncarved_.find(block_size);
  if (found == uncarved_.end()) return std::nullopt;
  Block block{found->second, found->second->carved, {}};
  block.segment->carved += block_size;
  if (block.segment->carved + block_size > block.segment->buffer.size) uncarved_.erase(found);
  return block;
}

bool Allocator::grow(std::unique_lock<std::mutex>& lock, std::uint64_t block_size, Block& block) {
  const std::uint64_t room =
      stats_.limit_bytes - std::min(stats_.limit_bytes, stats_.reserved_bytes);
  if (block_size > room) return false;
  const bool packed = traits_.asynchronous && !traits_.has_buffer_objects &&
                      block_size <= kLargestPacked && kSlabSize <= room;
  const std::uint64_t size = packed ? kSlabSize : block_size;
  stats_.reserved_bytes += size;
  lock.unlock();
  std::optional<Buffer> buffer;
  try {
    buffer = backend_.allocate(size);
  } catch (...) {
    lock.lock();
    stats_.reserved_bytes -= size;
    throw;
  }
  lock.lock();
  if (!buffer) {
    stats_.reserved_bytes -= size;
    return false;
  }
  ++stats_.buffers;
  stats_.peak_reserved_bytes = std::max(stats_.peak_reserved_bytes, stats_.reserved_bytes);
  block.segment = unused_.insert(unused_.end(), {*buffer, block_size, block_size, 0, false, {}});
  if (packed) uncarved_[block_size] = block.segment;
  return true;
}

void Allocator::free(Block block, bool reusable) noexcept {
  std::unique_lock lock(mutex_);
  const auto segment = block.segment;
  stats_.allocated_bytes -= segment->block_size;
  if (!reusable || !traits_.asynchronous) {
    segment->retired = true;
    if (traits_.asynchronous) merge_into(segment->lost_uses, block.uses);
  } else {
    // The next owner must follow the last write, but has no stake in whether it succeeded.
    if (block.uses.write.ticket != 0) {
      const Use write = std::exchange(block.uses.write, {});
      auto& others = block.uses.others;
      const auto same_stream = [&](Use use) { return use.stream == write.stream; };
      if (std::none_of(others.begin(), others.end(), same_stream)) others.push_back(write);
    }
    cached_[segment->block_size].push_back(std::move(block));
  }
  if (--segment->live > 0) return;
  unused_.splice(unused_.end(), in_use_, segment);
  if (segment->retired) release(lock, segment);
}

void Allocator::shrink_to(std::unique_lock<std::mutex>& lock, std::uint64_t reserved) {
  while (stats_.reserved_bytes > reserved && !unused_.empty()) release(lock, unused_.begin());
}

void Allocator::release(std::unique_lock<std::mutex>& lock, std::list<Segment>::iterator segment) {
  Uses uses = std::move(segment->lost_uses);
  if (const auto found = cached_.find(segment->block_size); found != cached_.end()) {
    std::deque<Block>& blocks = found->second;
    const auto is_ours = [&](const Block& block) { return block.segment == segment; };
    if (segment->buffer.size > segment->block_size) {
      for (const Block& block : blocks) {
        if (is_ours(block)) merge_into(uses, block.uses);
      }
      std::erase_if(blocks, is_ours);
    } else if (!segment->retired) {
      // Its one block is near the front, so releasing thousands takes linear time.
      const auto block = std::ranges::find_if(blocks, is_ours);
      merge_into(uses, block->uses);
      blocks.erase(block);
    }
    if (found->second.empty()) cached_.erase(found);
  }
  std::erase_if(uncarved_, [&](const auto& entry) { return entry.second == segment; });
  const Buffer buffer = segment->buffer;
  unused_.erase(segment);
  lock.unlock();
  if (!uses.others.empty()) scheduler_.wait_until_idle(uses);
  backend_.release(buffer);
  lock.lock();
  stats_.reserved_bytes -= buffer.size;
  --stats_.buffers;
}

MemoryStats Allocator::stats() {
  const std::lock_guard lock(mutex_);
  return stats_;
}

void Allocator::reset_peaks() {
  const std::lock_guard lock(mutex_);
  stats_.peak_allocated_bytes = stats_.allocated_bytes;
  stats_.peak_reserved_bytes = stats_.reserved_bytes;
}

void Allocator::empty_cache() {
  std::unique_lock lock(mutex_);
  shrink_to(lock, 0);
  most_allocated_ = stats_.allocated_bytes;
}

void Allocator::set_limit(std::optional<std::uint64_t> bytes) {
  std::unique_lock lock(mutex_);
  stats_.limit_bytes = bytes.value_or(traits_.memory_limit);
  shrink_to(lock, stats_.limit_bytes);
}

}  // namespace tensorsmith::detail
