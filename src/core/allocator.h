#pragma once

#include <cstdint>
#include <deque>
#include <list>
#include <map>
#include <mutex>
#include <optional>

#include "core/backend.h"
#include "core/scheduler.h"
#include "tensorsmith/memory.h"

namespace tensorsmith::detail {

/// One buffer of the device, cut into blocks of one size.
struct Segment {
  Buffer buffer;
  std::uint64_t block_size = 0;
  std::uint64_t carved = 0;  ///< bytes that have been handed out at least once
  std::uint64_t live = 0;    ///< blocks in use
  bool retired = false;      ///< has a block that must not be reused
  Uses lost_uses;            ///< of such blocks
};

struct Block {
  std::list<Segment>::iterator segment;
  std::uint64_t offset = 0;
  /// These outlive the storage, which orders a reused block's new work after its old.
  Uses uses;
};

/// The caching policy, the same for every device. docs/memory.md describes it.
class Allocator {
 public:
  Allocator(Device device, Backend& backend, Scheduler& scheduler);

  /// With `idle`, the block is one that the host can write without waiting.
  Block allocate(std::uint64_t size, bool idle);
  /// A block that is not `reusable` may still be in use by another library's queued work.
  void free(Block block, bool reusable) noexcept;

  MemoryStats stats();
  void reset_peaks();
  void empty_cache();
  void set_limit(std::optional<std::uint64_t> bytes);

  /// Held across fork(), so that the child finds it consistent.
  std::mutex& mutex() { return mutex_; }

 private:
  std::uint64_t block_size_for(std::uint64_t size) const;
  std::optional<Block> take_cached(std::uint64_t block_size, bool idle);
  std::optional<Block> carve(std::uint64_t block_size);
  bool grow(std::unique_lock<std::mutex>& lock, std::uint64_t block_size, Block& block);
  void shrink_to(std::unique_lock<std::mutex>& lock, std::uint64_t reserved);
  void release(std::unique_lock<std::mutex>& lock, std::list<Segment>::iterator segment);
  Block hand_out(Block block);

  Device device_;
  Backend& backend_;
  Scheduler& scheduler_;
  const Traits traits_;
  std::mutex mutex_;
  std::list<Segment> in_use_;
  std::list<Segment> unused_;                          ///< the stalest first
  std::map<std::uint64_t, std::deque<Block>> cached_;  ///< by block size
  std::map<std::uint64_t, std::list<Segment>::iterator> uncarved_;
  MemoryStats stats_;
  std::uint64_t most_allocated_ = 0;  ///< a peak that users cannot reset
};

}  // namespace tensorsmith::detail
