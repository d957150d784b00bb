#include "graphs.h"

#include <algorithm>

namespace tensorsmith::detail::metal {
namespace {

using Tensors = std::vector<MPSGraphTensor*>;

MPSGraphTensor* reshaped(MPSGraph* graph, MPSGraphTensor* tensor,
                         const std::vector<std::int64_t>& sizes) {
  return [graph reshapeTensor:tensor withShape:shape_of(sizes) name:nil];
}

// One layer in one direction, with the shapes that Apple documents.
Tensors build_lstm(MPSGraph* graph, const GraphKey& key, const Tensors& in) {
  const std::int64_t batch = key.inputs[0].sizes[1];
  const std::int64_t width = key.inputs[0].sizes[2];
  const std::int64_t hidden = key.inputs[2].sizes[2];
  MPSGraphTensor* input_weight = reshaped(graph, in[1], {4 * hidden, width});
  MPSGraphTensor* recurrent_weight = reshaped(graph, in[2], {4 * hidden, hidden});
  MPSGraphTensor* bias = reshaped(graph, in[3], {4 * hidden});
  MPSGraphTensor* h0 = reshaped(graph, in[4], {batch, hidden});
  MPSGraphTensor* c0 = reshaped(graph, in[5], {batch, hidden});
  MPSGraphLSTMDescriptor* descriptor = [MPSGraphLSTMDescriptor descriptor];
  descriptor.produceCell = YES;
  descriptor.training = YES;
  if (key.routine == Routine::Lstm) {
    NSArray<MPSGraphTensor*>* out = [graph LSTMWithSourceTensor:in[0]
                                                recurrentWeight:recurrent_weight
                                                    inputWeight:input_weight
                                                           bias:bias
                                                      initState:h0
                                                       initCell:c0
                                                     descriptor:descriptor
                                                           name:nil];
    return {out[0], out[1], out[2]};
  }
  NSArray<MPSGraphTensor*>* out =
      [graph LSTMGradientsWithSourceTensor:in[0]
                           recurrentWeight:recurrent_weight
                            sourceGradient:in[8]
                                    zState:in[7]
                             cellOutputFwd:in[6]
                             stateGradient:reshaped(graph, in[9], {batch, hidden})
                              cellGradient:reshaped(graph, in[10], {batch, hidden})
                               inputWeight:input_weight
                                      bias:bias
                                 initState:h0
                                  initCell:c0
                                      mask:nil
                                  peephole:nil
                                descriptor:descriptor
                                      name:nil];
  // The recurrent weight's comes before the input weight's, and the absent peephole has no place.
  return {out[0], out[2], out[1], out[3], out[4], out[5]};
}

Tensors build_routine(MPSGraph* graph, const GraphKey& key, const Tensors& in) {
  if (key.routine != Routine::Product) return build_lstm(graph, key, in);
  return {[graph matrixMultiplicationWithPrimaryTensor:in[0] secondaryTensor:in[1] name:nil]};
}

Graph build(const GraphKey& key) {
  Graph built{[MPSGraph new], {}, {}};
  Tensors logical;
  for (const GraphKey::Operand& input : key.inputs) {
    MPSGraphTensor* fed = [built.graph placeholderWithShape:shape_of(input.sizes)
                                                   dataType:data_type_of(input.dtype)
                                                       name:nil];
    built.inputs.push_back(fed);
    const NSUInteger last = input.sizes.size() - 1;
    logical.push_back(input.transposed ? [built.graph transposeTensor:fed
                                                            dimension:last - 1
                                                        withDimension:last
                                                                 name:nil]
                                       : fed);
  }
  built.outputs = build_routine(built.graph, key, logical);
  for (std::size_t i = 0; i < key.outputs.size(); ++i) {
    built.outputs[i] = reshaped(built.graph, built.outputs[i], key.outputs[i].sizes);
  }
  return built;
}

}  // namespace

MPSShape* shape_of(const std::vector<std::int64_t>& sizes) {
  NSMutableArray<NSNumber*>* shape = [NSMutableArray new];
  for (const std::int64_t size : sizes) [shape addObject:[NSNumber numberWithLongLong:size]];
  return shape;
}

MPSDataType data_type_of(DType dtype) {
  if (@available(macOS 14.0, *)) {
    if (dtype == DType::BFloat16) return MPSDataTypeBFloat16;
  }
  return dtype == DType::Float16 ? MPSDataTypeFloat16 : MPSDataTypeFloat32;
}

Graph GraphCache::get(const GraphKey& key) {
  const auto found = std::ranges::find(entries_, key, &std::pair<GraphKey, Graph>::first);
  if (found != entries_.end()) {
    entries_.splice(entries_.begin(), entries_, found);
  } else {
    entries_.emplace_front(key, build(key));
    if (entries_.size() > kCapacity) entries_.pop_back();
  }
  return entries_.front().second;
}

}  // namespace tensorsmith::detail::metal
