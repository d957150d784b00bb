// Building graphs.
#include <numeric>

#include "graph_node.h"

using namespace metal_sim;

namespace {

using Inputs = const std::vector<Values>&;

NSArray<MPSGraphTensor*>* make_tensors(Node node, const std::vector<Shape>& shapes,
                                       MPSDataType type) {
  for (MPSGraphTensor* input : node.inputs) {
    require(input != nil, "a nil graph tensor is not simulated");
    require(input->type == type, "a graph operation has operands of different types");
  }
  const auto shared = std::make_shared<Node>(std::move(node));
  NSMutableArray<MPSGraphTensor*>* tensors = [NSMutableArray new];
  for (const Shape& shape : shapes) {
    MPSGraphTensor* tensor = [MPSGraphTensor new];
    tensor->node = shared;
    tensor->output = tensors.count;
    tensor->sizes = shape;
    tensor->type = type;
    [tensors addObject:tensor];
  }
  return tensors;
}

template <typename Compute>
MPSGraphTensor* make_tensor(const std::vector<MPSGraphTensor*>& inputs, const Shape& shape,
                            Compute compute) {
  const auto single = [compute](Inputs in) { return std::vector<Values>{compute(in)}; };
  return make_tensors({inputs, single}, {shape}, inputs[0]->type)[0];
}

LstmSizes check_lstm(const std::vector<MPSGraphTensor*>& in, MPSGraphLSTMDescriptor* descriptor) {
  require(descriptor.produceCell && descriptor.training, "an LSTM must produce its cells and z");
  require(in[0]->sizes.size() == 3, "an LSTM's source is not [T,N,I]");
  const std::size_t steps = in[0]->sizes[0];
  const std::size_t batch = in[0]->sizes[1];
  const std::size_t width = in[0]->sizes[2];
  const std::size_t hidden = in[1]->sizes.back();
  const Shape state{batch, hidden};
  const Shape states{steps, batch, hidden};
  const std::vector<Shape> wanted{in[0]->sizes,
                                  {4 * hidden, hidden},
                                  {4 * hidden, width},
                                  {4 * hidden},
                                  state,
                                  state,
                                  {steps, batch, 4 * hidden},
                                  states,
                                  states,
                                  state,
                                  state};
  for (std::size_t i = 0; i < in.size(); ++i) {
    require(in[i] != nil && in[i]->sizes == wanted[i], "an LSTM's operand has the wrong shape");
  }
  return {steps, batch, width, hidden};
}

}  // namespace

std::size_t metal_sim::element_count(const Shape& shape) {
  return std::accumulate(shape.begin(), shape.end(), std::size_t{1}, std::multiplies());
}

Shape metal_sim::checked_shape(MPSShape* shape) {
  Shape sizes;
  for (NSNumber* size in shape) {
    require(size.longLongValue > 0, "a graph was given an empty tensor");
    sizes.push_back(size.longLongValue);
  }
  require(sizes.size() <= 16, "a graph tensor has more than 16 dimensions");
  require(element_count(sizes) < 1 << 30, "a graph tensor may need 2^32 bytes or more");
  return sizes;
}

@implementation MPSGraphObject
@end

@implementation MPSGraphTensor
@end

@implementation MPSGraphLSTMDescriptor
@synthesize produceCell, training;
+ (instancetype)descriptor {
  return [self new];
}
@end

@implementation MPSGraph
- (MPSGraphTensor*)placeholderWithShape:(MPSShape*)shape
                               dataType:(MPSDataType)type
                                   name:(NSString*)name {
  require(type == MPSDataTypeFloat32 || type == MPSDataTypeFloat16,
          "only float32 and float16 graphs are simulated; macOS 13 has no bfloat16");
  return make_tensors({}, {checked_shape(shape)}, type)[0];
}

- (MPSGraphTensor*)reshapeTensor:(MPSGraphTensor*)tensor
                       withShape:(MPSShape*)shape
                            name:(NSString*)name {
  const Shape sizes = checked_shape(shape);
  require(element_count(sizes) == element_count(tensor->sizes),
          "a reshape changes the element count");
  return make_tensor({tensor}, sizes, [](Inputs in) { return in[0]; });
}

- (MPSGraphTensor*)transposeTensor:(MPSGraphTensor*)tensor
                         dimension:(NSUInteger)first
                     withDimension:(NSUInteger)second
                              name:(NSString*)name {
  require(tensor->sizes.size() == 3 && first == 1 && second == 2,
          "only axes 1 and 2 are simulated");
  const std::size_t rows = tensor->sizes[1];
  const std::size_t columns = tensor->sizes[2];
  return make_tensor({tensor}, {tensor->sizes[0], columns, rows}, [=](Inputs in) {
    Values out(in[0].size());
    for (std::size_t i = 0; i < out.size(); ++i) {
      out[i - i % (rows * columns) + i % columns * rows + i / columns % rows] = in[0][i];
    }
    return out;
  });
}

- (MPSGraphTensor*)additionWithPrimaryTensor:(MPSGraphTensor*)a
                             secondaryTensor:(MPSGraphTensor*)b
                                        name:(NSString*)name {
  require(a->sizes == b->sizes, "broadcasting is not simulated");
  return make_tensor({a, b}, a->sizes, [](Inputs in) {
    Values out = in[0];
    for (std::size_t i = 0; i < out.size(); ++i) out[i] += in[1][i];
    return out;
  });
}

- (MPSGraphTensor*)matrixMultiplicationWithPrimaryTensor:(MPSGraphTensor*)a
                                         secondaryTensor:(MPSGraphTensor*)b
                                                    name:(NSString*)name {
  require(a->sizes.size() == 3 && b->sizes.size() == 3 && a->sizes[0] == b->sizes[0] &&
              a->sizes[2] == b->sizes[1],
          "a matrix product's shapes do not match");
  const std::size_t batch = a->sizes[0];
  const std::size_t m = a->sizes[1];
  const std::size_t k = a->sizes[2];
  const std::size_t n = b->sizes[2];
  require(k < 32767 || m < 16 || n < 16, "a product this deep is silently wrong on M1 and M2");
  return make_tensor({a, b}, {batch, m, n}, [=](Inputs in) {
    Values out(batch * m * n);
    for (std::size_t i = 0; i < batch; ++i) {
      add_product(&out[i * m * n], {&in[0][i * m * k]}, {&in[1][i * k * n]}, m, k, n);
    }
    return out;
  });
}

- (NSArray<MPSGraphTensor*>*)LSTMWithSourceTensor:(MPSGraphTensor*)source
                                  recurrentWeight:(MPSGraphTensor*)recurrent
                                      inputWeight:(MPSGraphTensor*)weight
                                             bias:(MPSGraphTensor*)bias
                                        initState:(MPSGraphTensor*)state
                                         initCell:(MPSGraphTensor*)cell
                                       descriptor:(MPSGraphLSTMDescriptor*)descriptor
                                             name:(NSString*)name {
  const std::vector<MPSGraphTensor*> inputs{source, recurrent, weight, bias, state, cell};
  const LstmSizes sizes = check_lstm(inputs, descriptor);
  const Shape states{sizes.steps, sizes.batch, sizes.hidden};
  return make_tensors({inputs, [=](Inputs in) { return lstm(sizes, in); }},
                      {states, states, {sizes.steps, sizes.batch, 4 * sizes.hidden}}, source->type);
}

- (NSArray<MPSGraphTensor*>*)LSTMGradientsWithSourceTensor:(MPSGraphTensor*)source
                                           recurrentWeight:(MPSGraphTensor*)recurrent
                                            sourceGradient:(MPSGraphTensor*)ofStates
                                                    zState:(MPSGraphTensor*)z
                                             cellOutputFwd:(MPSGraphTensor*)cells
                                             stateGradient:(MPSGraphTensor*)ofState
                                              cellGradient:(MPSGraphTensor*)ofCell
                                               inputWeight:(MPSGraphTensor*)weight
                                                      bias:(MPSGraphTensor*)bias
                                                 initState:(MPSGraphTensor*)state
                                                  initCell:(MPSGraphTensor*)cell
                                                      mask:(MPSGraphTensor*)mask
                                                  peephole:(MPSGraphTensor*)peephole
                                                descriptor:(MPSGraphLSTMDescriptor*)descriptor
                                                      name:(NSString*)name {
  require(mask == nil && peephole == nil, "masks and peepholes are not simulated");
  const std::vector<MPSGraphTensor*> inputs{source, recurrent, weight,   bias,    state, cell,
                                            z,      cells,     ofStates, ofState, ofCell};
  const LstmSizes sizes = check_lstm(inputs, descriptor);
  return make_tensors(
      {inputs, [=](Inputs in) { return lstm_gradients(sizes, in); }},
      {source->sizes, recurrent->sizes, weight->sizes, bias->sizes, state->sizes, cell->sizes},
      source->type);
}

- (void)encodeToCommandBuffer:(MPSCommandBuffer*)buffer
                        feeds:(MPSGraphTensorDataDictionary*)feeds
             targetOperations:(NSArray<MPSGraphOperation*>*)operations
            resultsDictionary:(MPSGraphTensorDataDictionary*)results
          executionDescriptor:(MPSGraphExecutionDescriptor*)descriptor {
  MPSGraphCompilationDescriptor* compilation = descriptor.compilationDescriptor;
  require(compilation != nil && compilation.optimizationLevel == MPSGraphOptimizationLevel0,
          "above optimisation level 0, a graph may leave the GPU");
  encode_graph(buffer, feeds, results);
}
@end
