#include "cuda/lanes.h"

#include <array>

#include "cuda/check.h"

namespace tensorsmith::detail::cuda {
namespace {

// One slot fills while the other is copied.
constexpr std::size_t kSlotCount = 2;
constexpr std::size_t kMostIdleLanes = 32;

}  // namespace

struct LanePool::Slots {
  Slots() = default;
  Slots(const Slots&) = delete;
  Slots& operator=(const Slots&) = delete;
  ~Slots() {
    for (cudaEvent_t event : copied) {
      if (event != nullptr) cudaEventDestroy(event);
    }
    if (stream != nullptr) cudaStreamDestroy(stream);
    cudaFreeHost(pinned);
  }

  void create() {
    check(cudaHostAlloc(&pinned, kSlotCount * Lane::kSlotSize, cudaHostAllocDefault), "pin host memory");
    check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "create a stream");
    for (cudaEvent_t& event : copied) {
      check(cudaEventCreateWithFlags(&event, cudaEventDisableTiming), "create an event");
    }
  }

  void* pinned = nullptr;
  cudaStream_t stream = nullptr;
  std::array<cudaEvent_t, kSlotCount> copied{};
};

class LanePool::PooledLane final : public Lane {
 public:
  PooledLane(LanePool& pool, std::shared_ptr<Slots> slots) : pool_(pool), slots_(std::move(slots)) {}
  ~PooledLane() override {
    if (pending_ && cudaStreamSynchronize(slots_->stream) != cudaSuccess) return;
    const std::lock_guard lock(pool_.mutex_);
    if (pool_.idle_.size() < kMostIdleLanes) pool_.idle_.push_back(std::move(slots_));
  }

  std::span<std::byte> next_slot() override {
    if (pending_) {
      const DeviceGuard guard(pool_.device_);
      check(cudaEventRecord(slots_->copied[current_], slots_->stream), "copy to the GPU");
      current_ = (current_ + 1) % kSlotCount;
      check(cudaEventSynchronize(slots_->copied[current_]), "copy to the GPU");
    }
    return {static_cast<std::byte*>(slots_->pinned) + current_ * kSlotSize, kSlotSize};
  }

  void upload(Address out, std::span<const std::byte> in) override {
    copy(flat_pointer(out.offset), in.data(), in.size(), cudaMemcpyHostToDevice);
  }
  void download(std::span<std::byte> out, Address in) override {
    copy(out.data(), flat_pointer(in.offset), out.size(), cudaMemcpyDeviceToHost);
  }

  void drain() override {
    check(cudaStreamSynchronize(slots_->stream), "copy between the host and the GPU");
    pending_ = false;
  }

 private:
  void copy(void* out, const void* in, std::size_t size, cudaMemcpyKind kind) {
    const DeviceGuard guard(pool_.device_);
    pending_ = true;
    check(cudaMemcpyAsync(out, in, size, kind, slots_->stream), "copy between the host and the GPU");
  }

  LanePool& pool_;
  std::shared_ptr<Slots> slots_;
  std::size_t current_ = 0;
  bool pending_ = false;
};

std::unique_ptr<Lane> LanePool::lend() {
  std::shared_ptr<Slots> slots;
  if (const std::lock_guard lock(mutex_); !idle_.empty()) {
    slots = std::move(idle_.back());
    idle_.pop_back();
  }
  if (!slots) {
    const DeviceGuard guard(device_);
    slots = std::make_shared<Slots>();
    slots->create();
  }
  return std::make_unique<PooledLane>(*this, std::move(slots));
}

}  // namespace tensorsmith::detail::cuda
