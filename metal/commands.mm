#include "commands.h"

#include <algorithm>
#include <utility>

#include "core/checked.h"
#include "dispatch_limits.h"
#include "pool.h"
#include "tensorsmith/error.h"

namespace tensorsmith::detail::metal {
namespace {

// Work is submitted once this much has gathered, or when something waits for it.
constexpr std::uint64_t kOperationsPerSubmission = 256;
constexpr std::uint64_t kStepsPerSubmission = 64 * kMiB / gpu::kBytesPerStep;
constexpr NSUInteger kIdleFill = 4;

template <typename Object>
Object required(Object object, const char* what) {
  if (object != nil) return object;
  throw Error(text("Metal could not create ", what, "; free some memory and try again"));
}

class MetalFence final : public Fence {
 public:
  MetalFence(std::vector<id<MTLCommandBuffer>> buffers, id<MTLSharedEvent> event,
             std::uint64_t value)
      : buffers_(std::move(buffers)), event_(event), value_(value) {}
  ~MetalFence() override {
    @autoreleasepool {
      buffers_.clear();
    }
  }

  bool done() override {
    @autoreleasepool {
      return std::all_of(buffers_.begin(), buffers_.end(), [](id<MTLCommandBuffer> buffer) {
        const MTLCommandBufferStatus status = buffer.status;
        return status == MTLCommandBufferStatusCompleted || status == MTLCommandBufferStatusError;
      });
    }
  }

  void wait() override {
    @autoreleasepool {
      for (id<MTLCommandBuffer> buffer : buffers_) [buffer waitUntilCompleted];
    }
  }

  std::optional<std::string> failure() override {
    std::optional<std::string> message;
    @autoreleasepool {
      for (id<MTLCommandBuffer> buffer : buffers_) {
        if (buffer.status != MTLCommandBufferStatusError) continue;
        message = (message ? *message + "; " : "") + message_of(buffer.error);
      }
    }
    return message;
  }

  double seconds_since(Fence& start) override {
    @autoreleasepool {
      const double begin = static_cast<MetalFence&>(start).buffers_.back().GPUEndTime;
      const double end = buffers_.back().GPUEndTime;
      if (begin > 0 && end > 0) return end - begin;
    }
    throw Error("Metal gave no time for an event; synchronize and use the host's clock instead");
  }

  void hold_back(id<MTLCommandBuffer> later) const {
    [later encodeWaitForEvent:event_ value:value_];
  }

 private:
  std::vector<id<MTLCommandBuffer>> buffers_;
  id<MTLSharedEvent> event_;
  std::uint64_t value_;
};

}  // namespace

Commands::Commands(id<MTLDevice> device, Pipelines& pipelines)
    : device_(device),
      pipelines_(pipelines),
      queue_(required([device newCommandQueue], "a command queue")),
      event_(required([device newSharedEvent], "an event")) {}

id<MTLCommandBuffer> Commands::open_buffer() {
  if (open_ == nil) open_ = required([queue_ commandBuffer], "a command buffer");
  return open_;
}

void Commands::end_encoder() {
  [blit_ endEncoding];
  [compute_ endEncoding];
  blit_ = nil;
  compute_ = nil;
}

id<MTLBlitCommandEncoder> Commands::blit_encoder() {
  if (blit_ == nil) blit_ = required([lend() blitCommandEncoder], "a blit encoder");
  return blit_;
}

// A serial encoder, whose dispatches need no barriers.
id<MTLComputeCommandEncoder> Commands::compute_encoder() {
  if (compute_ == nil) compute_ = required([lend() computeCommandEncoder], "a compute encoder");
  return compute_;
}

id<MTLCommandBuffer> Commands::lend() {
  end_encoder();
  return open_buffer();
}

void Commands::take_back(id<MTLCommandBuffer> current) {
  if (current != open_) continued_.push_back(open_);
  open_ = current;
}

void Commands::make_room(std::uint64_t steps) {
  if (open_steps_ > 0 && open_steps_ + steps > kDispatchLimits.steps) {
    [lend() commit];
    take_back(nil);
    open_steps_ = 0;
  }
  ++operations_;
  steps_ += steps;
  open_steps_ += steps;
}

bool Commands::is_full() const {
  return operations_ >= kOperationsPerSubmission || steps_ >= kStepsPerSubmission;
}

void Commands::fill_bytes(Address out, std::uint64_t size, std::uint8_t value) {
  make_room(size / gpu::kBytesPerStep);
  [blit_encoder() fillBuffer:buffer_of(out.buffer) range:NSMakeRange(out.offset, size) value:value];
}

void Commands::copy_bytes(Address out, Address in, std::uint64_t size) {
  make_room(size / gpu::kBytesPerStep);
  [blit_encoder() copyFromBuffer:buffer_of(in.buffer)
                    sourceOffset:in.offset
                        toBuffer:buffer_of(out.buffer)
               destinationOffset:out.offset
                            size:size];
}

void Commands::run(const Buffers& buffers, const gpu::Work& work) {
  gpu::plan(work, kDispatchLimits, [&](const gpu::Dispatch& dispatch) {
    id<MTLComputePipelineState> pipeline = pipelines_.get(dispatch.kernel);
    make_room(dispatch.steps);
    id<MTLComputeCommandEncoder> encoder = compute_encoder();
    [encoder setComputePipelineState:pipeline];
    // Offsets travel in the arguments, where Metal asks no alignment of them.
    for (std::size_t i = 0; i < buffers.size(); ++i) {
      [encoder setBuffer:buffer_of(buffers[i]) offset:0 atIndex:i];
    }
    static_assert(sizeof work < 4096, "setBytes takes less than 4 KB");
    [encoder setBytes:dispatch.args.data() length:dispatch.args.size() atIndex:kArgsIndex];
    [encoder dispatchThreadgroups:MTLSizeMake(dispatch.groups, 1, 1)
            threadsPerThreadgroup:MTLSizeMake(kernels::kGroupSize, 1, 1)];
  });
}

std::shared_ptr<Fence> Commands::submit(bool timed) {
  // Metal may skip a command buffer with no work, and then has no time for it.
  if (timed && operations_ == 0) {
    id<MTLBuffer> target = required(
        [device_ newBufferWithLength:kIdleFill options:MTLResourceStorageModeShared], "a buffer");
    fill_bytes({(__bridge void*)target, 0}, kIdleFill, 0);
  }
  id<MTLCommandBuffer> buffer = lend();
  id<MTLSharedEvent> event = event_;
  const std::uint64_t value = ++submissions_;
  [buffer encodeSignalEvent:event value:value];
  // A failed command buffer may never reach its signal, and other streams would wait for ever.
  [buffer addCompletedHandler:^(id<MTLCommandBuffer> finished) {
    if (finished.status == MTLCommandBufferStatusError && event.signaledValue < value) {
      event.signaledValue = value;
    }
  }];
  [buffer commit];
  open_ = nil;
  operations_ = steps_ = open_steps_ = 0;
  continued_.push_back(buffer);
  return std::make_shared<MetalFence>(std::exchange(continued_, {}), event, value);
}

void Commands::wait_for(Fence& fence) { static_cast<MetalFence&>(fence).hold_back(lend()); }

}  // namespace tensorsmith::detail::metal
