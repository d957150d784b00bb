// Binding graphs to buffers, and running them.
#include <bit>
#include <cmath>
#include <map>

#include "graph_node.h"
#include "metal_sim.h"

using namespace metal_sim;

@implementation MPSGraphTensorData {
 @public
  SimBuffer* buffer;
  Shape sizes;
  MPSDataType type;
}
- (instancetype)initWithMTLBuffer:(id<MTLBuffer>)bound
                            shape:(MPSShape*)shape
                         dataType:(MPSDataType)dataType {
  self = [super init];
  buffer = static_cast<SimBuffer*>(bound);
  sizes = checked_shape(shape);
  type = dataType;
  require(element_count(sizes) * (dataType & 0xff) / 8 <= bound.length,
          "a buffer is too small for its graph tensor");
  return self;
}
@end

@implementation MPSGraphCompilationDescriptor
@synthesize optimizationLevel;
- (instancetype)init {
  self = [super init];
  optimizationLevel = MPSGraphOptimizationLevel1;
  return self;
}
@end

@implementation MPSGraphExecutionDescriptor {
  MPSGraphCompilationDescriptor* _compilation;
}
- (MPSGraphCompilationDescriptor*)compilationDescriptor {
  return _compilation;
}
- (void)setCompilationDescriptor:(MPSGraphCompilationDescriptor*)compilation {
  _compilation = compilation;
}
@end

@implementation MPSCommandBuffer {
  SimCommandBuffer* _root;
}
+ (instancetype)commandBufferWithCommandBuffer:(id<MTLCommandBuffer>)root {
  MPSCommandBuffer* wrapper = [self new];
  wrapper->_root = static_cast<SimCommandBuffer*>(root);
  return wrapper;
}
- (id<MTLCommandBuffer>)rootCommandBuffer {
  return _root;
}
- (void)commitAndContinue {
  [_root commit];
  _root = static_cast<SimCommandBuffer*>([_root->queue commandBuffer]);
}
@end

namespace {

std::atomic<long> graphs_encoded = 0;

struct BFloat16 {
  // Rounds to 8 significant bits, ties to even.
  explicit BFloat16(double value) {
    int exponent = 0;
    const double fraction = std::nearbyint(std::frexp(value, &exponent) * 256);
    bits =
        std::bit_cast<std::uint32_t>(static_cast<float>(std::ldexp(fraction, exponent - 8))) >> 16;
  }
  operator double() const { return std::bit_cast<float>(std::uint32_t{bits} << 16); }
  std::uint16_t bits;
};

template <typename Visit>
void with_elements(MPSGraphTensorData* data, const Visit& visit) {
  if (data->type == MPSDataTypeFloat16)
    return visit(reinterpret_cast<_Float16*>(data->buffer->bytes));
  if (data->type == MPSDataTypeBFloat16)
    return visit(reinterpret_cast<BFloat16*>(data->buffer->bytes));
  visit(reinterpret_cast<float*>(data->buffer->bytes));
}

void check_binding(MPSGraphTensor* tensor, MPSGraphTensorData* data) {
  require(data != nil, "a placeholder was not fed");
  require(data->sizes == tensor->sizes && data->type == tensor->type,
          "bound data differs from its graph tensor in shape or type");
}

class Evaluation {
 public:
  explicit Evaluation(MPSGraphTensorDataDictionary* feeds) : feeds_(feeds) {}

  const Values& of(MPSGraphTensor* tensor) {
    const Node* node = tensor->node.get();
    if (!known_.contains(node)) known_[node] = node->compute ? compute(*node) : fetch(tensor);
    return known_[node][tensor->output];
  }

 private:
  std::vector<Values> compute(const Node& node) {
    std::vector<Values> inputs;
    inputs.reserve(node.inputs.size());
    for (MPSGraphTensor* input : node.inputs) inputs.push_back(of(input));
    return node.compute(inputs);
  }

  std::vector<Values> fetch(MPSGraphTensor* placeholder) {
    MPSGraphTensorData* data = feeds_[placeholder];
    check_binding(placeholder, data);
    Values values;
    with_elements(data,
                  [&](auto* first) { values.assign(first, first + element_count(data->sizes)); });
    return {values};
  }

  MPSGraphTensorDataDictionary* feeds_;
  std::map<const Node*, std::vector<Values>> known_;
};

}  // namespace

void metal_sim::encode_graph(MPSCommandBuffer* buffer, MPSGraphTensorDataDictionary* feeds,
                             MPSGraphTensorDataDictionary* results) {
  for (MPSGraphTensor* result in results.allKeys) {
    check_binding(result, results[result]);
    for (MPSGraphTensor* fed in feeds.allKeys) {
      require(feeds[fed]->buffer != results[result]->buffer, "a graph's result overlaps a feed");
    }
  }
  const auto work = [=] {
    Evaluation evaluation(feeds);
    for (MPSGraphTensor* result in results.allKeys) {
      with_elements(results[result], [&]<typename Element>(Element* out) {
        for (const double value : evaluation.of(result)) *out++ = static_cast<Element>(value);
      });
    }
  };
  [static_cast<SimCommandBuffer*>(buffer.rootCommandBuffer) append:{work}];
  // MPSGraph may do this at any time.
  if (++graphs_encoded % 3 == 0) [buffer commitAndContinue];
}

long metal_sim_graphs_encoded() { return graphs_encoded; }
