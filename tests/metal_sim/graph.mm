// Building graphs.
#include <algorithm>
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

void check_product(std::size_t m, std::size_t k, std::size_t n, MPSDataType type) {
  require(k < 32767 || m < 16 || n < 16, "a product this deep is silently wrong on M1 and M2");
  if (std::max({m, k, n}) <= 32768) return;
  require(is_macos_at_least(14, 4), "a product this wide is silently wrong before macOS 14.4");
  require(type != MPSDataTypeBFloat16 || is_macos_at_least(15),
          "a bfloat16 product this wide fails on macOS 14");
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
  for (const std::size_t terms : {width, hidden}) {
    check_product(steps * batch, terms, 4 * hidden, in[0]->type);
    // The gradients of the input or the state, and of the weight.
    check_product(steps * batch, 4 * hidden, terms, in[0]->type);
    check_product(4 * hidden, steps * batch, terms, in[0]->type);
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
  require(type == MPSDataTypeFloat32 || type == MPSDataTypeFloat16 || type == MPSDataTypeBFloat16,
          "only graphs of floats are simulated");
  require(type != MPSDataTypeBFloat16 || is_macos_at_least(14), "macOS 13 has no bfloat16");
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
  require(first + 2 == tensor->sizes.size() && second == first + 1,
          "only the last two axes are simulated");
  const std::size_t rows = tensor->sizes[first];
  const std::size_t columns = tensor->sizes[second];
  Shape swapped = tensor->sizes;
  std::swap(swapped[first], swapped[second]);
  return make_tensor({tensor}, swapped, [=](Inputs in) {
    Values out(in[0].size());
    for (std::size_t i = 0; i < out.size(); ++i) {
      out[i - i % (rows * columns) + i % columns * rows + i / columns % rows] = in[0][i];
    }
    return out;
  });
}

- (MPSGraphTensor*)matrixMultiplicationWithPrimaryTensor:(MPSGraphTensor*)a
                                         secondaryTensor:(MPSGraphTensor*)b
                                                    name:(NSString*)name {
  const std::size_t rank = a->sizes.size();
  require((rank == 2 || rank == 3) && b->sizes.size() == rank &&
              (rank == 2 || a->sizes[0] == b->sizes[0]) && a->sizes.back() == b->sizes[rank - 2],
          "a matrix product's shapes do not match");
  const std::size_t batch = rank == 3 ? a->sizes[0] : 1;
  const std::size_t m = a->sizes[rank - 2];
  const std::size_t k = a->sizes.back();
  const std::size_t n = b->sizes.back();
  check_product(m, k, n, a->type);
  Shape result = a->sizes;
  result.back() = n;
  return make_tensor({a, b}, result, [=](Inputs in) {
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
