// Command queues and command buffers.
#include "gpu.h"
#include "metal_sim.h"

using metal_sim::Gpu;
using metal_sim::require;

namespace {

constexpr int kMostUnfinished = 64;
// A loop that polls must end, so polling is the one way to make progress without waiting.
constexpr int kPollsBeforeProgress = 32;

std::atomic<long> commits_to_skip = -1;

}  // namespace

@implementation SimQueue
- (id<MTLCommandBuffer>)commandBuffer {
  metal_sim::check_process();
  while (unfinished >= kMostUnfinished) {
    require(Gpu::instance().finish_oldest(self) || unfinished < kMostUnfinished,
            "64 uncommitted command buffers would block this thread for ever");
  }
  ++unfinished;
  SimCommandBuffer* buffer = [SimCommandBuffer new];
  buffer->queue = self;
  return buffer;
}
@end

@implementation SimCommandBuffer {
  std::atomic<int> _polls;
  std::atomic<bool> _errorWasRead;
}
- (void)dealloc {
  if (state == MTLCommandBufferStatusNotEnqueued) --queue->unfinished;
  require(state != MTLCommandBufferStatusError || _errorWasRead,
          "a command buffer failed and its error was never read");
}
- (void)checkOpen {
  metal_sim::check_process();
  require(state == MTLCommandBufferStatusNotEnqueued, "a command buffer was used after its commit");
  require(!encoding, "an encoder is still open on the command buffer");
}
- (void)append:(metal_sim::Command)command {
  [self checkOpen];
  commands.push_back(std::move(command));
}
- (id<MTLBlitCommandEncoder>)blitCommandEncoder {
  [self checkOpen];
  return metal_sim::make_blit_encoder(self);
}
- (id<MTLComputeCommandEncoder>)computeCommandEncoder {
  [self checkOpen];
  return metal_sim::make_compute_encoder(self);
}
- (void)encodeSignalEvent:(id<MTLEvent>)event value:(uint64_t)value {
  [self append:{{}, nil, static_cast<SimEvent*>(event), value}];
}
- (void)encodeWaitForEvent:(id<MTLEvent>)event value:(uint64_t)value {
  [self append:{{}, static_cast<SimEvent*>(event), nil, value}];
}
- (void)addCompletedHandler:(MTLCommandBufferHandler)handler {
  require(state == MTLCommandBufferStatusNotEnqueued, "a handler was added after the commit");
  MTLCommandBufferHandler copied = handler;  // ARC copies a block on assignment
  handlers.push_back(copied);
}
- (void)commit {
  [self checkOpen];
  if (commits_to_skip >= 0) doomed = commits_to_skip-- == 0;
  state = MTLCommandBufferStatusCommitted;
  Gpu::instance().commit(self);
}
- (void)waitUntilCompleted {
  require(state != MTLCommandBufferStatusNotEnqueued,
          "waiting for an uncommitted command buffer would never end");
  Gpu::instance().finish(self);
}
- (MTLCommandBufferStatus)status {
  const MTLCommandBufferStatus seen = state;
  if (seen == MTLCommandBufferStatusCommitted && ++_polls == kPollsBeforeProgress) {
    Gpu::instance().start(self);
  }
  return seen;
}
- (NSError*)error {
  if (state != MTLCommandBufferStatusError) return nil;
  _errorWasRead = true;
  return metal_sim::make_error("Simulated GPU fault (kIOGPUCommandBufferCallbackErrorPageFault)");
}
- (CFTimeInterval)GPUEndTime {
  return state >= MTLCommandBufferStatusCompleted ? end_time : 0;
}
@end

void metal_sim_fail_command_buffer(long skipped) { commits_to_skip = skipped; }
