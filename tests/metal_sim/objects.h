// The simulator's own classes behind Metal's protocols.
#pragma once

#import <Metal/Metal.h>

#include <functional>
#include <vector>

#include "rules.h"
#include "shader_registry.h"

@interface SimBuffer : NSObject <MTLBuffer> {
 @public
  std::byte* bytes;
  NSUInteger size;
  bool untracked;
}
@end

@interface SimEvent : NSObject <MTLSharedEvent> {
 @public
  std::atomic<std::uint64_t> value;
}
@end

@interface SimPipeline : NSObject <MTLComputePipelineState> {
 @public
  metal_sim::Kernel kernel;
}
@end

@interface SimQueue : NSObject <MTLCommandQueue> {
 @public
  std::atomic<int> unfinished;
}
@end

namespace metal_sim {

struct Command {
  std::function<void()> work;
  SimEvent* awaited = nil;
  SimEvent* signalled = nil;
  std::uint64_t value = 0;
};

}  // namespace metal_sim

@interface SimCommandBuffer : NSObject <MTLCommandBuffer> {
 @public
  SimQueue* queue;
  std::vector<metal_sim::Command> commands;
  std::vector<MTLCommandBufferHandler> handlers;
  std::atomic<MTLCommandBufferStatus> state;
  bool encoding;
  bool doomed;
  double end_time;
}
/// Adds a command, which needs the buffer uncommitted and with no encoder open.
- (void)append:(metal_sim::Command)command;
@end

namespace metal_sim {

bool is_macos_at_least(long major, long minor = 0);
NSError* make_error(const char* message);
/// Aborts in a forked child.
void check_process();
id<MTLLibrary> compile_library(NSString* source, MTLCompileOptions* options, NSError** error);
id<MTLComputePipelineState> make_pipeline(id<MTLFunction> function);
id<MTLBlitCommandEncoder> make_blit_encoder(SimCommandBuffer* buffer);
id<MTLComputeCommandEncoder> make_compute_encoder(SimCommandBuffer* buffer);

}  // namespace metal_sim
