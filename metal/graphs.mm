#include "graphs.h"

#include <algorithm>

#include "core/checked.h"

namespace tensorsmith::detail::metal {
namespace {

using Tensors = std::vector<MPSGraphTensor*>;

MPSGraphTensor* reshaped(MPSGraph* graph, MPSGraphTensor* tensor,
                         const std::vector<std::int64_t>& sizes) {
  return [graph reshapeTensor:tensor withShape:shape_of(sizes) name:nil];
}

Tensors build_product(MPSGraph* graph, const Tensors& in) {
  MPSGraphTensor* product = [graph matrixMultiplicationWithPrimaryTensor:in[0]
                                                         secondaryTensor:in[1]
                                                                    name:nil];
  if (in.size() == 2) return {product};
  return {[graph additionWithPrimaryTensor:product secondaryTensor:in[2] name:nil]};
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
  switch (key.routine) {
    case Routine::Product:
    case Routine::AddProduct:
      return build_product(graph, in);
    default:
      return build_lstm(graph, key, in);
  }
}

Graph build(const GraphKey& key, const std::vector<Array>& outputs) {
  Graph built{[MPSGraph new], {}, {}};
  Tensors logical;
  for (const GraphKey::Input& input : key.inputs) {
    MPSGraphTensor* fed =
        [built.graph placeholderWithShape:shape_of({input.sizes.begin(), input.sizes.end()})
                                 dataType:data_type_of(input.dtype)
                                     name:nil];
    built.inputs.push_back(fed);
    logical.push_back(input.transposed ? [built.graph transposeTensor:fed
                                                            dimension:1
                                                        withDimension:2
                                                                 name:nil]
                                       : fed);
  }
  built.outputs = build_routine(built.graph, key, logical);
  for (std::size_t i = 0; i < outputs.size(); ++i) {
    const auto& sizes = outputs[i].sizes;
    built.outputs[i] = reshaped(built.graph, built.outputs[i], {sizes.begin(), sizes.end()});
  }
  return built;
}

}  // namespace

DType graph_dtype(Routine routine, const Array& array) {
  return routine == Routine::Product && array.dtype == DType::Float16 ? DType::Float16
                                                                      : DType::Float32;
}

bool is_safe_for_graph(const Call& call) {
  // MPSNDArray aborts on 2^31 elements, and on some systems on 2^32 bytes.
  const auto fits = [](const Array& array) {
    return is_floating_point(array.dtype) && static_cast<std::uint64_t>(array.numel()) < kGiB;
  };
  if (!std::ranges::all_of(call.inputs, fits) || !std::ranges::all_of(call.outputs, fits))
    return false;
  // On M1 and M2, a product over 32767 or more terms reads beyond its operands.
  constexpr std::int64_t kFirstWrongDepth = 32767;
  const auto& sizes = call.inputs[0].sizes;
  if (is_product(call.routine)) {
    const auto& out = call.outputs[0].sizes;
    return sizes[2] < kFirstWrongDepth || out[1] < 16 || out[2] < 16;
  }
  if (call.routine != Routine::Lstm && call.routine != Routine::LstmGradient) return true;
  // These are the depths of its products. Both directions decide alike, as gates pass between them.
  return std::max({sizes[0] * sizes[1], sizes[2], call.inputs[2].sizes[1]}) < kFirstWrongDepth;
}

MPSShape* shape_of(const std::vector<std::int64_t>& sizes) {
  NSMutableArray<NSNumber*>* shape = [NSMutableArray new];
  for (const std::int64_t size : sizes) [shape addObject:[NSNumber numberWithLongLong:size]];
  return shape;
}

MPSDataType data_type_of(DType dtype) {
  return dtype == DType::Float16 ? MPSDataTypeFloat16 : MPSDataTypeFloat32;
}

Graph GraphCache::get(const GraphKey& key, const std::vector<Array>& outputs) {
  const auto found = std::ranges::find(entries_, key, &std::pair<GraphKey, Graph>::first);
  if (found != entries_.end()) {
    entries_.splice(entries_.begin(), entries_, found);
  } else {
    entries_.emplace_front(key, build(key, outputs));
    if (entries_.size() > kCapacity) entries_.pop_back();
  }
  return entries_.front().second;
}

}  // namespace tensorsmith::detail::metal
