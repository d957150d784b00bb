#include "commands.h"

#include <algorithm>
#include <utility>

#include "core/checked.h"
#include "pool.h"
#include "tensorsmith/error.h"

namespace tensorsmith::detail::metal {
namespace {

// A command buffer is committed once it holds this much, or when something waits for it.
constexpr std::uint64_t kOperationsPerBuffer = 256;
constexpr std::uint64_t kBytesPerBuffer = 64 * kMiB;
// Metal cuts a grid to 32 bits without a word.
constexpr std::uint64_t kItemsPerDispatch = 1 << 30;
constexpr NSUInteger kGroupSize = 256;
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

void Commands::take_back(id<MTLCommandBuffer> current, std::uint64_t bytes) {
  if (current != open_) continued_.push_back(open_);
  open_ = current;
  count(bytes);
}

void Commands::count(std::uint64_t bytes) {
  ++operations_;
  bytes_ += bytes;
}

bool Commands::is_full() const {
  return operations_ >= kOperationsPerBuffer || bytes_ >= kBytesPerBuffer;
}

void Commands::fill_bytes(Address out, std::uint64_t size, std::uint8_t value) {
  [blit_encoder() fillBuffer:buffer_of(out.buffer) range:NSMakeRange(out.offset, size) value:value];
  count(size);
}

void Commands::copy_bytes(Address out, Address in, std::uint64_t size) {
  [blit_encoder() copyFromBuffer:buffer_of(in.buffer)
                    sourceOffset:in.offset
                        toBuffer:buffer_of(out.buffer)
               destinationOffset:out.offset
                            size:size];
  count(size);
}

void Commands::copy(void* out, void* in, const kernels::CopyArgs& args) {
  dispatch({"copy", args.from == args.to ? "move_items" : "cast_items"}, std::array{out, in}, args);
}

void Commands::dispatch(const Kernel& kernel, std::span<void* const> buffers, const void* args,
                        std::size_t args_size, std::uint64_t items) {
  id<MTLComputePipelineState> pipeline = pipelines_.get(kernel);
  id<MTLComputeCommandEncoder> encoder = compute_encoder();
  [encoder setComputePipelineState:pipeline];
  // Offsets travel in the arguments, where Metal asks no alignment of them.
  for (std::size_t i = 0; i < buffers.size(); ++i) {
    [encoder setBuffer:buffer_of(buffers[i]) offset:0 atIndex:i];
  }
  [encoder setBytes:args length:args_size atIndex:kArgsIndex];
  const NSUInteger group = std::min(kGroupSize, pipeline.maxTotalThreadsPerThreadgroup);
  for (std::uint64_t first = 0; first < items; first += kItemsPerDispatch) {
    const NSUInteger threads = std::min(kItemsPerDispatch, items - first);
    [encoder setBytes:&first length:sizeof first atIndex:kFirstItemIndex];
    [encoder dispatchThreads:MTLSizeMake(threads, 1, 1)
        threadsPerThreadgroup:MTLSizeMake(std::min(group, threads), 1, 1)];
  }
  count(4 * items);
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
  operations_ = 0;
  bytes_ = 0;
  continued_.push_back(buffer);
  return std::make_shared<MetalFence>(std::exchange(continued_, {}), event, value);
}

void Commands::wait_for(Fence& fence) { static_cast<MetalFence&>(fence).hold_back(lend()); }

}  // namespace tensorsmith::detail::metal
