#pragma once

#import <Metal/Metal.h>

#include <memory>
#include <vector>

#include "core/backend.h"
#include "pipelines.h"

namespace tensorsmith::detail::metal {

inline id<MTLBuffer> buffer_of(void* handle) { return (__bridge id<MTLBuffer>)handle; }

/// One stream's command queue, its open command buffer and its one open encoder. Callers hold the
/// device's lock and an autorelease pool.
class Commands {
 public:
  Commands(id<MTLDevice> device, Pipelines& pipelines);

  void fill_bytes(Address out, std::uint64_t size, std::uint8_t value);
  void copy_bytes(Address out, Address in, std::uint64_t size);
  void run(const Buffers& buffers, const gpu::Work& work);

  /// Notes work that is about to be encoded, in the steps of gpu::Limits. If the open command
  /// buffer would then hold too much, it is committed first.
  void make_room(std::uint64_t steps);
  /// The open command buffer with no encoder on it, for MPSGraph to encode into.
  id<MTLCommandBuffer> lend();
  /// Takes it back, or its successor if MPSGraph has committed it.
  void take_back(id<MTLCommandBuffer> current);

  bool is_full() const;
  std::shared_ptr<Fence> submit(bool timed);
  void wait_for(Fence& fence);

 private:
  id<MTLCommandBuffer> open_buffer();
  id<MTLBlitCommandEncoder> blit_encoder();
  id<MTLComputeCommandEncoder> compute_encoder();
  void end_encoder();

  id<MTLDevice> device_;
  Pipelines& pipelines_;
  id<MTLCommandQueue> queue_;
  id<MTLSharedEvent> event_;  // counts submissions, for other streams to wait on
  std::uint64_t submissions_ = 0;
  id<MTLCommandBuffer> open_ = nil;
  std::vector<id<MTLCommandBuffer>> continued_;  // committed since the last submission
  id<MTLBlitCommandEncoder> blit_ = nil;
  id<MTLComputeCommandEncoder> compute_ = nil;
  std::uint64_t operations_ = 0;  // since the last submission
  std::uint64_t steps_ = 0;       // likewise
  std::uint64_t open_steps_ = 0;
};

}  // namespace tensorsmith::detail::metal
