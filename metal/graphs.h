#pragma once

#import <MetalPerformanceShadersGraph/MetalPerformanceShadersGraph.h>

#include <list>
#include <vector>

#include "core/routines.h"

namespace tensorsmith::detail::metal {

/// All that shapes a graph.
struct GraphKey {
  struct Operand {
    DType dtype;
    std::vector<std::int64_t> sizes;  ///< as they lie in memory
    bool transposed;                  ///< with the last two dimensions swapped
    bool operator==(const Operand&) const = default;
  };

  Routine routine;
  std::vector<Operand> inputs;
  std::vector<Operand> outputs;
  bool operator==(const GraphKey&) const = default;
};

struct Graph {
  MPSGraph* graph;
  std::vector<MPSGraphTensor*> inputs;
  std::vector<MPSGraphTensor*> outputs;
};

MPSShape* shape_of(const std::vector<std::int64_t>& sizes);
MPSDataType data_type_of(DType dtype);

/// Keeps the most recently used graphs. Called under the device's lock.
class GraphCache {
 public:
  Graph get(const GraphKey& key);

 private:
  static constexpr std::size_t kCapacity = 64;
  std::list<std::pair<GraphKey, Graph>> entries_;
};

}  // namespace tensorsmith::detail::metal
