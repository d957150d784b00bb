#pragma once

#import <Metal/Metal.h>

#include <memory>
#include <span>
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
  /// Runs a kernel once for each item of `args.walk`.
  template <typename Args>
  void dispatch(const Kernel& kernel, std::span<void* const> buffers, const Args& args) {
    static_assert(sizeof args < 4096, "setBytes takes less than 4 KB");
    dispatch(kernel, buffers, &args, sizeof args, args.walk.count);
  }
  void copy(void* out, void* in, const kernels::CopyArgs& args);

  /// The open command buffer with no encoder on it, for MPSGraph to encode into.
  id<MTLCommandBuffer> lend();
  /// Takes it back, or its successor if MPSGraph has committed it.
  void take_back(id<MTLCommandBuffer> current, std::uint64_t bytes);

  bool is_full() const;
  std::shared_ptr<Fence> submit(bool timed);
  void wait_for(Fence& fence);

 private:
  void dispatch(const Kernel& kernel, std::span<void* const> buffers, const void* args,
                std::size_t args_size, std::uint64_t count);
  id<MTLCommandBuffer> open_buffer();
  id<MTLBlitCommandEncoder> blit_encoder();
  id<MTLComputeCommandEncoder> compute_encoder();
  void end_encoder();
  void count(std::uint64_t bytes);

  id<MTLDevice> device_;
  Pipelines& pipelines_;
  id<MTLCommandQueue> queue_;
  id<MTLSharedEvent> event_;  // counts submissions, for other streams to wait on
  std::uint64_t submissions_ = 0;
  id<MTLCommandBuffer> open_ = nil;
  std::vector<id<MTLCommandBuffer>> continued_;  // committed by MPSGraph since the last submission
  id<MTLBlitCommandEncoder> blit_ = nil;
  id<MTLComputeCommandEncoder> compute_ = nil;
  std::uint64_t operations_ = 0;
  std::uint64_t bytes_ = 0;
};

}  // namespace tensorsmith::detail::metal
