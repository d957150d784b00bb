#include "graph_runner.h"

#include <utility>

#include "graph_rules.h"

namespace tensorsmith::detail::metal {
namespace {

bool is_row_major(const Array& array) {
  std::int64_t expected = 1;
  for (int d = 2; d >= 0; --d) {
    if (array.sizes[d] > 1 && array.strides[d] != expected) return false;
    expected *= array.sizes[d];
  }
  return true;
}

// 16-bit products of three dimensions have been seen to go wrong on M5, so a lone one has two.
GraphKey::Operand operand_of(Routine routine, const Array& array) {
  GraphKey::Operand operand{
      array.dtype, {array.sizes.begin(), array.sizes.end()}, !is_row_major(array)};
  if (operand.transposed) std::swap(operand.sizes[1], operand.sizes[2]);
  if (is_product(routine) && array.sizes[0] == 1) operand.sizes.erase(operand.sizes.begin());
  return operand;
}

MPSGraphTensorDataDictionary* bound_to(const std::vector<MPSGraphTensor*>& tensors,
                                       const std::vector<GraphKey::Operand>& operands,
                                       const std::vector<Array>& arrays) {
  NSMutableDictionary<MPSGraphTensor*, MPSGraphTensorData*>* bound = [NSMutableDictionary new];
  for (std::size_t i = 0; i < arrays.size(); ++i) {
    bound[tensors[i]] =
        [[MPSGraphTensorData alloc] initWithMTLBuffer:buffer_of(arrays[i].address.buffer)
                                                shape:shape_of(operands[i].sizes)
                                             dataType:data_type_of(operands[i].dtype)];
  }
  return bound;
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

void run_graph(const Call& call, GraphCache& cache, Commands& commands) {
  GraphKey key{call.routine, {}, {}};
  for (const Array& array : call.inputs) key.inputs.push_back(operand_of(call.routine, array));
  for (const Array& array : call.outputs) key.outputs.push_back(operand_of(call.routine, array));
  const Graph graph = cache.get(key);
  commands.make_room(steps_of(call));
  MPSCommandBuffer* buffer = [MPSCommandBuffer commandBufferWithCommandBuffer:commands.lend()];
  [graph.graph encodeToCommandBuffer:buffer
                               feeds:bound_to(graph.inputs, key.inputs, call.inputs)
                    targetOperations:nil
                   resultsDictionary:bound_to(graph.outputs, key.outputs, call.outputs)
                 executionDescriptor:on_the_gpu_alone()];
  commands.take_back(buffer.rootCommandBuffer);
}

}  // namespace tensorsmith::detail::metal
