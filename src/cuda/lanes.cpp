#include "cuda/lanes.h"

#include <sys/mman.h>

#include <array>

#include "cuda/check.h"

namespace tensorsmith::detail::cuda {
namespace {

// One slot fills while the other is copied. Together they are one huge page.
constexpr std::size_t kSlotCount = 2;
constexpr std::size_t kMostIdleLanes = 32;
constexpr const char* kCopying = "copy between the host and the GPU";

}  // namespace

struct LanePool::Slots {
  Slots() = default;
  Slots(const Slots&) = delete;
  Slots& operator=(const Slots&) = delete;
  ~Slots() {
    for (cudaEvent_t event : copied) {
      if (event != nullptr) cudaEventDestroy(event);
    }
    if (is_pinned) cudaHostUnregister(memory.host);
    if (memory.host != nullptr) host->release(memory);
  }

  // Pinning a huge page of our own takes half as long as cudaHostAlloc.
  void create() {
    memory = host->allocate(kSlotCount * Lane::kSlotSize).value_or(Buffer());
    if (memory.host == nullptr) throw std::bad_alloc();
    madvise(memory.host, memory.size, MADV_DONTFORK);
    *memory.host = {};
    check(cudaHostRegister(memory.host, memory.size, cudaHostRegisterDefault), "pin host memory");
    is_pinned = true;
    for (cudaEvent_t& event : copied) {
      check(cudaEventCreateWithFlags(&event, cudaEventDisableTiming), "create an event");
    }
  }

  std::unique_ptr<Backend> host = cpu_driver().open(0);
  Buffer memory;
  bool is_pinned = false;
  std::array<cudaEvent_t, kSlotCount> copied{};
};

class LanePool::PooledLane final : public Lane {
 public:
  PooledLane(LanePool& pool, std::shared_ptr<Slots> slots)
      : pool_(pool), slots_(std::move(slots)) {}
  ~PooledLane() override {
    if (pending_ && cudaStreamSynchronize(pool_.stream_) != cudaSuccess) return;
    const std::lock_guard lock(pool_.mutex_);
    if (pool_.idle_.size() < kMostIdleLanes) pool_.idle_.push_back(std::move(slots_));
  }

  std::span<std::byte> next_slot() override {
    if (pending_) {
      mark_current();
      current_ = (current_ + 1) % kSlotCount;
      wait_for_current();
    }
    return {slots_->memory.host + current_ * kSlotSize, kSlotSize};
  }

  void upload(Address out, std::span<const std::byte> in) override {
    copy(flat_pointer(out.offset), in.data(), in.size(), cudaMemcpyHostToDevice);
  }
  void download(std::span<std::byte> out, Address in) override {
    copy(out.data(), flat_pointer(in.offset), out.size(), cudaMemcpyDeviceToHost);
  }

  void drain() override {
    mark_current();
    wait_for_current();
    pending_ = false;
  }

 private:
  void mark_current() {
    const DeviceGuard guard(pool_.device_);
    check(cudaEventRecord(slots_->copied[current_], pool_.stream_), kCopying);
  }
  void wait_for_current() { check(cudaEventSynchronize(slots_->copied[current_]), kCopying); }

  void copy(void* out, const void* in, std::size_t size, cudaMemcpyKind kind) {
    const DeviceGuard guard(pool_.device_);
    pending_ = true;
    check(cudaMemcpyAsync(out, in, size, kind, pool_.stream_), kCopying);
  }

  LanePool& pool_;
  std::shared_ptr<Slots> slots_;
  std::size_t current_ = 0;
  bool pending_ = false;
};

std::unique_ptr<Lane> LanePool::lend() {
  const DeviceGuard guard(device_);
  std::shared_ptr<Slots> slots;
  {
    const std::lock_guard lock(mutex_);
    if (stream_ == nullptr) {
      check(cudaStreamCreateWithFlags(&stream_, cudaStreamNonBlocking), "create a stream");
    }
    if (!idle_.empty()) {
      slots = std::move(idle_.back());
      idle_.pop_back();
    }
  }
  if (!slots) {
    slots = std::make_shared<Slots>();
    slots->create();
  }
  return std::make_unique<PooledLane>(*this, std::move(slots));
}

}  // namespace tensorsmith::detail::cuda
