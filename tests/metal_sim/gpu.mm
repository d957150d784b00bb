#include "gpu.h"

#include <algorithm>
#include <chrono>
#include <thread>
#include <utility>

#include "metal_sim.h"

namespace metal_sim {

Gpu& Gpu::instance() {
  check_process();
  static Gpu* const gpu = new Gpu;
  return *gpu;
}

Gpu::Gpu() {
  std::thread([this] { serve(); }).detach();
}

void Gpu::commit(SimCommandBuffer* buffer) {
  const std::lock_guard lock(mutex_);
  committed_.push_back(buffer);
}

void Gpu::start(SimCommandBuffer* buffer) {
  const std::lock_guard lock(mutex_);
  demanded_.push_back(buffer);
  changed_.notify_all();
}

void Gpu::finish(SimCommandBuffer* buffer) {
  std::unique_lock lock(mutex_);
  const auto finished = [&] { return std::ranges::find(committed_, buffer) == committed_.end(); };
  if (finished()) return;
  demanded_.push_back(buffer);
  changed_.notify_all();
  changed_.wait(lock, [&] { return finished() && !busy_; });
}

bool Gpu::finish_oldest(SimQueue* queue) {
  SimCommandBuffer* buffer =
      oldest([&](SimCommandBuffer* b) { return queue == nil || b->queue == queue; });
  if (buffer != nil) finish(buffer);
  return buffer != nil;
}

template <typename Predicate>
SimCommandBuffer* Gpu::oldest(const Predicate& predicate) {
  const std::lock_guard lock(mutex_);
  const auto found = std::find_if(committed_.begin(), committed_.end(), predicate);
  return found != committed_.end() ? *found : nil;
}

void Gpu::serve() {
  std::unique_lock lock(mutex_);
  for (;;) {
    changed_.wait(lock, [&] { return !demanded_.empty(); });
    busy_ = true;
    @autoreleasepool {
      SimCommandBuffer* buffer = demanded_.front();
      demanded_.pop_front();
      lock.unlock();
      run(buffer);
    }
    lock.lock();
    busy_ = false;
    changed_.notify_all();
  }
}

void Gpu::run(SimCommandBuffer* buffer) {
  while (buffer->state == MTLCommandBufferStatusCommitted) {
    SimCommandBuffer* next = oldest([&](SimCommandBuffer* b) { return b->queue == buffer->queue; });
    require(
        next->state.exchange(MTLCommandBufferStatusScheduled) == MTLCommandBufferStatusCommitted,
        "command buffers wait for each other's events");
    for (const Command& command : std::exchange(next->commands, {})) {
      if (!next->doomed) run_command(command);
    }
    const auto now = std::chrono::steady_clock::now().time_since_epoch();
    next->end_time = std::chrono::duration<double>(now).count();
    next->state = next->doomed ? MTLCommandBufferStatusError : MTLCommandBufferStatusCompleted;
    for (MTLCommandBufferHandler handler : std::exchange(next->handlers, {})) handler(next);
    --next->queue->unfinished;
    const std::lock_guard lock(mutex_);
    committed_.remove(next);
  }
}

void Gpu::run_command(const Command& command) {
  if (command.work) command.work();
  if (command.signalled != nil) command.signalled.signaledValue = command.value;
  while (command.awaited != nil && command.awaited->value < command.value) {
    SimCommandBuffer* signaller = oldest([&](SimCommandBuffer* buffer) {
      return std::ranges::any_of(buffer->commands, [&](const Command& other) {
        return other.signalled == command.awaited && other.value >= command.value;
      });
    });
    require(signaller != nil, "a command buffer waits for an event that nothing will signal");
    run(signaller);
  }
}

}  // namespace metal_sim

void metal_sim_drain() {
  @autoreleasepool {
    while (metal_sim::Gpu::instance().finish_oldest(nil)) {
    }
  }
}
