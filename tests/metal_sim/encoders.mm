// Blit and compute encoders.
#include <cstring>
#include <memory>

#include "objects.h"

using metal_sim::require;

namespace {

void check_blit_range(id<MTLBuffer> buffer, NSUInteger offset, NSUInteger size) {
  require(buffer != nil, "a blit was given a nil buffer");
  require(size > 0, "a blit has length 0");
  require(offset % 4 == 0 && size % 4 == 0, "a blit's offset or length is not a multiple of 4");
  require(size < 4ULL << 30, "a blit of 4 GiB or more silently goes wrong");
  require(offset <= buffer.length && size <= buffer.length - offset,
          "a blit reaches outside its buffer");
}

std::byte* bytes_of(id<MTLBuffer> buffer) { return static_cast<SimBuffer*>(buffer)->bytes; }

struct alignas(16) InlineChunk {
  std::byte bytes[16];
};

// What an index is bound to, and what keeps that alive.
struct Argument {
  metal_sim::Binding binding;
  id<MTLBuffer> buffer = nil;
  std::shared_ptr<InlineChunk[]> copied;
};

}  // namespace

@interface SimEncoder : NSObject
@end

@implementation SimEncoder {
  SimCommandBuffer* _owner;
}
- (instancetype)initOn:(SimCommandBuffer*)owner {
  self = [super init];
  _owner = owner;
  owner->encoding = true;
  return self;
}
- (void)dealloc {
  require(_owner == nil, "an encoder was released before endEncoding");
}
- (void)encode:(std::function<void()>)work {
  require(_owner != nil, "an encoder was used after endEncoding");
  _owner->commands.push_back({std::move(work)});
}
- (void)endEncoding {
  require(_owner != nil, "an encoder was used after endEncoding");
  _owner->encoding = false;
  _owner = nil;
}
@end

@interface SimBlitEncoder : SimEncoder <MTLBlitCommandEncoder>
@end

@implementation SimBlitEncoder
- (void)fillBuffer:(id<MTLBuffer>)buffer range:(NSRange)range value:(uint8_t)value {
  check_blit_range(buffer, range.location, range.length);
  [self encode:[=] { std::memset(bytes_of(buffer) + range.location, value, range.length); }];
}
- (void)copyFromBuffer:(id<MTLBuffer>)source
          sourceOffset:(NSUInteger)from
              toBuffer:(id<MTLBuffer>)destination
     destinationOffset:(NSUInteger)to
                  size:(NSUInteger)size {
  check_blit_range(source, from, size);
  check_blit_range(destination, to, size);
  require(source != destination || from + size <= to || to + size <= from,
          "a blit's source and destination overlap");
  [self encode:[=] { std::memcpy(bytes_of(destination) + to, bytes_of(source) + from, size); }];
}
@end

@interface SimComputeEncoder : SimEncoder <MTLComputeCommandEncoder>
@end

@implementation SimComputeEncoder {
  SimPipeline* _pipeline;
  std::map<NSUInteger, Argument> _arguments;
}
- (void)bind:(const Argument&)argument at:(NSUInteger)index {
  require(index < metal_sim::Bindings().size(), "a buffer index is above 30");
  _arguments[index] = argument;
}
- (void)setComputePipelineState:(id<MTLComputePipelineState>)pipeline {
  _pipeline = static_cast<SimPipeline*>(pipeline);
}
- (void)setBuffer:(id<MTLBuffer>)buffer offset:(NSUInteger)offset atIndex:(NSUInteger)index {
  require(buffer != nil && offset < buffer.length, "setBuffer's offset lies outside the buffer");
  [self bind:Argument {
    {bytes_of(buffer) + offset, buffer.length - offset}, buffer, {}
  }
          at:index];
}
- (void)setBytes:(const void*)bytes length:(NSUInteger)length atIndex:(NSUInteger)index {
  require(length > 0 && length < 4096, "setBytes takes from 1 byte to less than 4 KB");
  const std::shared_ptr<InlineChunk[]> copied(new InlineChunk[(length + 15) / 16]);
  std::memcpy(copied.get(), bytes, length);
  [self bind:Argument{{copied[0].bytes, length}, nil, copied} at:index];
}
- (void)dispatchThreadgroups:(MTLSize)groups threadsPerThreadgroup:(MTLSize)group {
  require(_pipeline != nil, "a dispatch has no pipeline");
  require(groups.height * groups.depth * group.height * group.depth == 1,
          "only one-dimensional grids are simulated");
  require(group.width > 0 && group.width <= _pipeline->kernel.largest_group,
          "a threadgroup exceeds maxTotalThreadsPerThreadgroup");
  require(groups.width > 0 && groups.width <= UINT32_MAX / group.width,
          "a grid is empty, or would be cut to 32 bits");
  const metal_sim::Grid grid{static_cast<std::uint32_t>(groups.width),
                             static_cast<std::uint32_t>(group.width)};
  [self encode:[arguments = _arguments, kernel = _pipeline->kernel, grid] {
    metal_sim::Bindings bindings;
    for (const auto& [index, argument] : arguments) bindings[index] = argument.binding;
    kernel.launch(bindings, grid);
  }];
}
@end

id<MTLBlitCommandEncoder> metal_sim::make_blit_encoder(SimCommandBuffer* buffer) {
  return [[SimBlitEncoder alloc] initOn:buffer];
}

id<MTLComputeCommandEncoder> metal_sim::make_compute_encoder(SimCommandBuffer* buffer) {
  return [[SimComputeEncoder alloc] initOn:buffer];
}
