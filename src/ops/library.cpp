#include "ops/library.h"

#include <algorithm>

#include "core/memory.h"
#include "core/traversal.h"
#include "tensorsmith/factories.h"

namespace tensorsmith::detail {
namespace {

Call call_of(Routine routine, const std::vector<Tensor>& inputs,
             const std::vector<Tensor>& outputs) {
  Call call{routine, {}, {}};
  for (const Tensor& input : inputs) call.inputs.push_back(array_of(input));
  for (const Tensor& output : outputs) call.outputs.push_back(array_of(output));
  return call;
}

void enqueue_call(Routine routine, const std::vector<Tensor>& inputs,
                  const std::vector<Tensor>& outputs) {
  const Call call = call_of(routine, inputs, outputs);
  std::vector<Access> accesses;
  accesses.reserve(inputs.size() + 2 * outputs.size());
  for (const Tensor& input : inputs) accesses.push_back(reads(input));
  if (routine == Routine::AddProduct) accesses.push_back(reads(outputs[0]));
  for (const Tensor& output : outputs) accesses.push_back(writes(output));
  runtime_of(outputs[0]).enqueue(accesses, [&](Queue& queue) { queue.call(call); });
}

bool begins_its_buffer(const Tensor& tensor) {
  return tensor.is_contiguous() && address_of(tensor).offset == 0;
}

Tensor empty_of_its_shape(const Tensor& tensor) {
  return empty(tensor.shape(), tensor.dtype(), tensor.device());
}

Tensor bindable_input(const Tensor& input) {
  const auto whole = [](const Tensor& tensor) {
    return begins_its_buffer(tensor) ? tensor : empty_of_its_shape(tensor).copy_(tensor);
  };
  if (input.dim() < 2 || !array_of(input).is_transposed()) return whole(input);
  return whole(input.transpose(-1, -2)).transpose(-1, -2);
}

// For Traits::has_buffer_objects. The stand-ins are tensors, so the memory limit counts them.
void enqueue_with_stand_ins(Routine routine, const std::vector<Tensor>& inputs,
                            const std::vector<Tensor>& outputs) {
  std::vector<Tensor> bound;
  bound.reserve(inputs.size() + outputs.size());
  for (const Tensor& input : inputs) bound.push_back(bindable_input(input));
  for (const Tensor& output : outputs) {
    // The library may write a result while it still reads its inputs, so they share no buffer.
    const bool is_taken = std::ranges::any_of(bound, [&](const Tensor& other) {
      return address_of(other).buffer == address_of(output).buffer;
    });
    bound.push_back(begins_its_buffer(output) && !is_taken ? output : empty_of_its_shape(output));
  }
  const auto results = bound.begin() + std::ssize(inputs);
  enqueue_call(routine, {bound.begin(), results}, {results, bound.end()});
  for (std::size_t i = 0; i < outputs.size(); ++i) {
    const Tensor& result = bound[inputs.size() + i];
    if (result.storage() != outputs[i].storage()) outputs[i].copy_(result);
  }
}

}  // namespace

Array array_of(const Tensor& tensor) {
  Array array{address_of(tensor), tensor.dtype()};
  std::ranges::copy_backward(tensor.shape(), array.sizes.end());
  std::ranges::copy_backward(tensor.strides(), array.strides.end());
  // The stride of a dimension of size 1 is arbitrary, and libraries check it.
  if (array.sizes[2] == 1) array.strides[2] = 1;
  if (array.sizes[1] == 1) array.strides[1] = array.strides[2] == 1 ? array.sizes[2] : 1;
  return array;
}

bool is_offered(Routine routine, const std::vector<Tensor>& inputs,
                const std::vector<Tensor>& outputs) {
  return runtime_of(outputs[0]).backend->offers(call_of(routine, inputs, outputs));
}

bool try_call(Routine routine, const std::vector<Tensor>& inputs,
              const std::vector<Tensor>& outputs) {
  if (!is_offered(routine, inputs, outputs)) return false;
  if (runtime_of(outputs[0]).traits.has_buffer_objects) {
    enqueue_with_stand_ins(routine, inputs, outputs);
  } else {
    enqueue_call(routine, inputs, outputs);
  }
  return true;
}

}  // namespace tensorsmith::detail
