#pragma once

#import <MetalPerformanceShadersGraph/MetalPerformanceShadersGraph.h>

#include <functional>
#include <memory>
#include <vector>

#include "graph_math.h"
#include "objects.h"

namespace metal_sim {

using Shape = std::vector<std::size_t>;

/// An operation of a graph. A placeholder has no `compute`.
struct Node {
  std::vector<MPSGraphTensor*> inputs;
  std::function<std::vector<Values>(const std::vector<Values>&)> compute;
};

/// Aborts on a shape that MPSNDArray cannot hold.
Shape checked_shape(MPSShape* shape);
std::size_t element_count(const Shape& shape);

/// Encodes the work that fills `results`.
void encode_graph(MPSCommandBuffer* buffer, MPSGraphTensorDataDictionary* feeds,
                  MPSGraphTensorDataDictionary* results);

}  // namespace metal_sim

@interface MPSGraphTensor () {
 @public
  std::shared_ptr<metal_sim::Node> node;
  std::size_t output;
  metal_sim::Shape sizes;
  MPSDataType type;
}
@end
