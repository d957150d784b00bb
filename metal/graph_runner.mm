#include "graph_runner.h"

#include <algorithm>
#include <bit>

#include "core/checked.h"
#include "core/dtypes.h"
#include "tensorsmith/error.h"

namespace tensorsmith::detail::metal {
namespace {

constexpr std::uint64_t kSmallestScratch = 16 * kKiB;
constexpr std::uint64_t kLargestKeptScratch = kMiB;

Array swapped(Array array) {
  std::swap(array.sizes[1], array.sizes[2]);
  std::swap(array.strides[1], array.strides[2]);
  return array;
}

bool is_row_major(const Array& array) {
  std::int64_t expected = 1;
  for (int d = 2; d >= 0; --d) {
    if (array.sizes[d] > 1 && array.strides[d] != expected) return false;
    expected *= array.sizes[d];
  }
  return true;
}

void copy_array(Commands& commands, const Array& out, const Array& in) {
  kernels::CopyArgs args{{},
                         kernel_type(in.dtype),
                         kernel_type(out.dtype),
                         static_cast<std::uint64_t>(itemsize(out.dtype))};
  args.walk.count = out.numel();
  args.walk.rank = 3;
  args.walk.offsets[0] = out.address.offset;
  args.walk.offsets[1] = in.address.offset;
  for (int d = 0; d < 3; ++d) {
    args.walk.sizes[d] = out.sizes[2 - d];
    args.walk.strides[0][d] = out.strides[2 - d] * itemsize(out.dtype);
    args.walk.strides[1][d] = in.strides[2 - d] * itemsize(in.dtype);
  }
  void* const source = in.address.buffer;
  commands.run({out.address.buffer, source, source, source}, args);
}

MPSGraphExecutionDescriptor* on_the_gpu_alone() {
  // The default level may move work to the Neural Engine, at a lower precision.
  MPSGraphCompilationDescriptor* compilation = [MPSGraphCompilationDescriptor new];
  compilation.optimizationLevel = MPSGraphOptimizationLevel0;
  MPSGraphExecutionDescriptor* execution = [MPSGraphExecutionDescriptor new];
  execution.compilationDescriptor = compilation;
  return execution;
}

}  // namespace

/// Binds an array to a graph, which takes only dense elements at the start of a buffer. Any other
/// array has a stand-in, gathered before the graph runs or scattered after it.
class GraphRunner::Placeholder {
 public:
  Placeholder(GraphRunner& runner, std::size_t slot, const Array& array, DType dtype, bool may_bind)
      : commands_(runner.commands_), array_(array), bound_(array) {
    direct_ = may_bind && array.address.offset == 0 && array.dtype == dtype && is_row_major(array);
    if (direct_) return;
    buffer_ = runner.scratch(slot, array.numel() * itemsize(dtype));
    bound_ = {{(__bridge void*)buffer_, 0},
              dtype,
              array.sizes,
              {array.sizes[1] * array.sizes[2], array.sizes[2], 1}};
  }

  const Array& bound() const { return bound_; }
  void gather() const {
    if (!direct_) copy_array(commands_, bound_, array_);
  }
  void scatter() const {
    if (!direct_) copy_array(commands_, array_, bound_);
  }

  MPSGraphTensorData* data() const {
    return [[MPSGraphTensorData alloc]
        initWithMTLBuffer:buffer_of(bound_.address.buffer)
                    shape:shape_of({bound_.sizes.begin(), bound_.sizes.end()})
                 dataType:data_type_of(bound_.dtype)];
  }

 private:
  Commands& commands_;
  Array array_;
  Array bound_;
  bool direct_ = false;
  id<MTLBuffer> buffer_ = nil;
};

id<MTLBuffer> GraphRunner::scratch(std::size_t slot, std::uint64_t size) {
  if (slot >= scratch_.size()) scratch_.resize(slot + 1);
  if (scratch_[slot].length >= size) return scratch_[slot];
  const bool kept = size <= kLargestKeptScratch;
  const std::uint64_t length = round_up(kept ? std::bit_ceil(size) : size, kSmallestScratch);
  id<MTLBuffer> buffer = nil;
  if (length <= device_.maxBufferLength) {
    buffer = [device_ newBufferWithLength:length options:MTLResourceStorageModeShared];
  }
  if (buffer == nil) {
    throw OutOfMemoryError(text("cannot allocate ", ByteSize{size},
                                " on mps:0 for an operand of "
                                "MPSGraph; free some tensors and call empty_cache"));
  }
  if (kept) scratch_[slot] = buffer;
  return buffer;
}

void GraphRunner::run(const Call& call) {
  std::vector<Array> arrays = call.inputs;
  if (call.routine == Routine::AddProduct) arrays.push_back(call.outputs[0]);
  const std::size_t input_count = arrays.size();
  arrays.insert(arrays.end(), call.outputs.begin(), call.outputs.end());

  GraphKey key{call.routine, {}};
  std::vector<Placeholder> placeholders;
  std::uint64_t bytes = 0;
  for (const Array& array : arrays) {
    const bool is_input = placeholders.size() < input_count;
    const bool transposed = is_input && !is_row_major(array) && is_row_major(swapped(array));
    // A graph may write a result while it still reads its feeds, so they share no buffer.
    const bool may_bind =
        is_input || std::ranges::none_of(placeholders, [&](const Placeholder& other) {
          return other.bound().address.buffer == array.address.buffer;
        });
    placeholders.emplace_back(*this, placeholders.size(), transposed ? swapped(array) : array,
                              graph_dtype(call.routine, array), may_bind);
    const Array& bound = placeholders.back().bound();
    if (is_input) key.inputs.push_back({bound.dtype, bound.sizes, transposed});
    bytes += bound.numel() * itemsize(bound.dtype);
  }

  const Graph graph = cache_.get(key, call.outputs);
  NSMutableDictionary<MPSGraphTensor*, MPSGraphTensorData*>* feeds = [NSMutableDictionary new];
  NSMutableDictionary<MPSGraphTensor*, MPSGraphTensorData*>* results = [NSMutableDictionary new];
  for (std::size_t i = 0; i < placeholders.size(); ++i) {
    if (i < input_count) {
      placeholders[i].gather();
      feeds[graph.inputs[i]] = placeholders[i].data();
    } else {
      results[graph.outputs[i - input_count]] = placeholders[i].data();
    }
  }
  commands_.make_room(bytes / gpu::kBytesPerStep);
  MPSCommandBuffer* buffer = [MPSCommandBuffer commandBufferWithCommandBuffer:commands_.lend()];
  [graph.graph encodeToCommandBuffer:buffer
                               feeds:feeds
                    targetOperations:nil
                   resultsDictionary:results
                 executionDescriptor:on_the_gpu_alone()];
  commands_.take_back(buffer.rootCommandBuffer);
  for (std::size_t i = input_count; i < placeholders.size(); ++i) placeholders[i].scatter();
}

}  // namespace tensorsmith::detail::metal
