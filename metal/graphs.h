#pragma once

#import <MetalPerformanceShadersGraph/MetalPerformanceShadersGraph.h>

#include <array>
#include <list>
#include <vector>

#include "core/routines.h"

namespace tensorsmith::detail::metal {

/// The type in which a graph takes or gives an array. bfloat16 would need macOS 14.
DType graph_dtype(Routine routine, const Array& array);
/// Whether MPSGraph is known to do this call right.
bool is_safe_for_graph(const Call& call);

/// All that shapes a graph.
struct GraphKey {
  struct Input {
    DType dtype;
    std::array<std::int64_t, 3> sizes;  ///< as fed
    bool transposed;                    ///< fed with its last two dimensions swapped
    bool operator==(const Input&) const = default;
  };

  Routine routine;
  std::vector<Input> inputs;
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
  Graph get(const GraphKey& key, const std::vector<Array>& outputs);

 private:
  static constexpr std::size_t kCapacity = 64;
  std::list<std::pair<GraphKey, Graph>> entries_;
};

}  // namespace tensorsmith::detail::metal
