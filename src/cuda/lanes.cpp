#include "cuda/lanes.h"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <thread>

#include "core/checked.h"
#include "cuda/check.h"
#include "cuda/device_guard.h"
#include "cuda/pinned_memory.h"
#include "cuda/pull.h"

namespace tensorsmith::detail::cuda {
namespace {

// One slot fills while the other is copied.
constexpr std::size_t kSlotCount = 2;
constexpr std::uint64_t kLaneSize = kSlotCount * Lane::kSlotSize;
constexpr std::size_t kMostIdleLanes = 32;
// Smaller uploads go by the copy engine, which need not wait for a busy GPU.
constexpr std::uint64_t kSmallestPull = 64 * kKiB;
// A receipt that takes longer may never come, and only the driver can say why.
constexpr std::chrono::milliseconds kPatience{2};
constexpr const char* kCopying = "copy between the host and the GPU";

bool shows(Receipt& receipt, std::uint32_t ticket) {
  return std::ranges::all_of(receipt.by_block, [&](std::uint32_t& written) {
    return std::atomic_ref(written).load(std::memory_order_acquire) == ticket;
  });
}

}  // namespace

struct LanePool::Slots {
  Slots(int device, std::shared_ptr<PinnedMemory> memory, std::byte* bytes, Receipt* receipts)
      : device(device), memory(std::move(memory)), bytes(bytes), receipts(receipts) {
    // The highest priority, so that uploads go ahead of a model's queued blocks.
    int highest = 0;
    check(cudaDeviceGetStreamPriorityRange(nullptr, &highest), "create a stream");
    check(cudaStreamCreateWithPriority(&stream, cudaStreamNonBlocking, highest), "create a stream");
  }
  ~Slots() {
    const DeviceGuard guard(device);
    cudaStreamDestroy(stream);
  }
  Slots(const Slots&) = delete;
  Slots& operator=(const Slots&) = delete;

  int device;
  std::shared_ptr<PinnedMemory> memory;
  std::byte* bytes;
  Receipt* receipts;
  /// What each slot's receipt shows once its last pull is over. New memory shows 0.
  std::array<std::uint32_t, kSlotCount> tickets{};
  cudaStream_t stream = nullptr;
};

class LanePool::PooledLane final : public Lane {
 public:
  PooledLane(LanePool& pool, std::shared_ptr<Slots> slots)
      : pool_(pool), slots_(std::move(slots)) {}
  ~PooledLane() override {
    if (pending_ && synchronize() != cudaSuccess) return;
    const std::lock_guard lock(pool_.mutex_);
    if (pool_.idle_.size() < kMostIdleLanes) pool_.idle_.push_back(std::move(slots_));
  }

  std::span<std::byte> next_slot() override {
    if (pending_) {
      if (lacks_receipt_ && !start_pull(nullptr, nullptr, 0)) drain();
      current_ = (current_ + 1) % kSlotCount;
      wait_for_receipt();
    }
    return {slots_->bytes + current_ * kSlotSize, kSlotSize};
  }

  void upload(Address out, std::span<const std::byte> in) override {
    const std::uint64_t misaligned =
        (out.offset | flat_address(in.data()).offset | in.size()) % kPullAlignment;
    const bool is_pulled =
        in.size() >= kSmallestPull && misaligned == 0 &&
        start_pull(flat_pointer(out.offset), slots_->memory->for_kernels(in.data()), in.size());
    if (!is_pulled)
      start_copy(flat_pointer(out.offset), in.data(), in.size(), cudaMemcpyHostToDevice);
  }
  void download(std::span<std::byte> out, Address in) override {
    start_copy(out.data(), flat_pointer(in.offset), out.size(), cudaMemcpyDeviceToHost);
  }

  void drain() override {
    check(synchronize(), kCopying);
    pending_ = lacks_receipt_ = false;
  }

 private:
  cudaError_t synchronize() const {
    const DeviceGuard guard(pool_.device_);
    return cudaStreamSynchronize(slots_->stream);
  }

  // False if the kernel cannot run here, which leaves the copy engine.
  bool start_pull(void* out, const void* in, std::uint64_t size) {
    if (!pool_.can_pull_.load(std::memory_order_relaxed)) return false;
    const DeviceGuard guard(pool_.device_);
    pending_ = true;
    std::uint32_t& ticket = slots_->tickets[current_];
    pull(slots_->stream, out, in, size, slots_->memory->for_kernels(&slots_->receipts[current_]),
         ticket + 1);
    const cudaError_t status = cudaGetLastError();
    if (lacks_code(status)) {
      pool_.can_pull_ = false;
      return false;
    }
    check(status, kCopying);
    ++ticket;
    lacks_receipt_ = false;
    return true;
  }

  void start_copy(void* out, const void* in, std::size_t size, cudaMemcpyKind kind) {
    const DeviceGuard guard(pool_.device_);
    pending_ = lacks_receipt_ = true;
    check(cudaMemcpyAsync(out, in, size, kind, slots_->stream), kCopying);
  }

  void wait_for_receipt() {
    const auto deadline = std::chrono::steady_clock::now() + kPatience;
    while (pending_ && !shows(slots_->receipts[current_], slots_->tickets[current_])) {
      if (std::chrono::steady_clock::now() > deadline) drain();
      std::this_thread::yield();
    }
  }

  LanePool& pool_;
  std::shared_ptr<Slots> slots_;
  std::size_t current_ = 0;
  bool pending_ = false;
  bool lacks_receipt_ = false;  ///< the current slot has a copy that no pull follows
};

// Pinning many lanes at once costs little more than pinning one.
void LanePool::grow_to(std::size_t count) {
  if (idle_.size() >= count) return;
  const DeviceGuard guard(device_);
  const std::uint64_t size = round_up((count - idle_.size()) * kLaneSize, kHugePage);
  const std::uint64_t lanes = size / kLaneSize;
  const auto memory =
      std::make_shared<PinnedMemory>(device_, size + lanes * kSlotCount * sizeof(Receipt));
  auto* receipts = reinterpret_cast<Receipt*>(memory->data() + size);
  for (std::uint64_t i = 0; i < lanes; ++i) {
    idle_.push_back(std::make_shared<Slots>(device_, memory, memory->data() + i * kLaneSize,
                                            receipts + i * kSlotCount));
  }
}

void LanePool::reserve(std::size_t count) {
  const std::lock_guard lock(mutex_);
  grow_to(count);
}

std::unique_ptr<Lane> LanePool::lend() {
  const std::lock_guard lock(mutex_);
  grow_to(1);
  auto lane = std::make_unique<PooledLane>(*this, std::move(idle_.back()));
  idle_.pop_back();
  return lane;
}

}  // namespace tensorsmith::detail::cuda
