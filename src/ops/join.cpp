#include <algorithm>
#include <stdexcept>

#include "core/checked.h"
#include "core/dtypes.h"
#include "core/text.h"
#include "ops/checks.h"
#include "tensorsmith/factories.h"

namespace tensorsmith {

using namespace detail;

namespace {

void check_list(std::string_view operation, const std::vector<Tensor>& tensors) {
  if (tensors.empty()) throw std::invalid_argument(text(operation, ": the list has no tensors"));
  std::vector<Argument> arguments;
  arguments.reserve(tensors.size());
  for (const Tensor& tensor : tensors) {
    arguments.push_back({"tensors[" + std::to_string(arguments.size()) + "]", &tensor});
  }
  check_same_device(operation, arguments);
}

// PyTorch lets a tensor of shape [0] join tensors of any shape.
bool is_placeholder(const Tensor& tensor) { return tensor.dim() == 1 && tensor.numel() == 0; }

}  // namespace

Tensor cat(const std::vector<Tensor>& tensors, std::int64_t dim) {
  check_list("cat", tensors);
  DType dtype = tensors[0].dtype();
  for (const Tensor& tensor : tensors) dtype = promote(dtype, tensor.dtype());
  const auto model = std::find_if_not(tensors.begin(), tensors.end(), is_placeholder);
  if (model == tensors.end()) return empty({0}, dtype, tensors[0].device());
  if (model->dim() == 0) throw std::invalid_argument("cat: scalars have no dimension; use stack()");
  dim = wrap_dim("cat", dim, model->dim());

  Dims sizes = model->shape();
  sizes[dim] = 0;
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    if (is_placeholder(tensors[i])) continue;
    Dims others = tensors[i].shape();
    if (others.size() == sizes.size()) others[dim] = sizes[dim];
    if (others != sizes) {
      throw std::invalid_argument(text("cat: tensors[", i, "] has shape ", tensors[i].shape(),
                                       ", which must match ", model->shape(),
                                       " except in dimension ", dim));
    }
    sizes[dim] = checked_add(sizes[dim], tensors[i].size(dim));
  }
  Tensor joined = empty(sizes, dtype, model->device());
  std::int64_t start = 0;
  for (const Tensor& tensor : tensors) {
    if (is_placeholder(tensor)) continue;
    joined.narrow(dim, start, tensor.size(dim)).copy_(tensor);
    start += tensor.size(dim);
  }
  return joined;
}

Tensor stack(const std::vector<Tensor>& tensors, std::int64_t dim) {
  check_list("stack", tensors);
  dim = wrap_dim("stack", dim, tensors[0].dim() + 1);
  std::vector<Tensor> layers;
  layers.reserve(tensors.size());
  for (const Tensor& tensor : tensors) {
    if (tensor.shape() != tensors[0].shape()) {
      throw std::invalid_argument(text("stack: tensors[", layers.size(), "] has shape ",
                                       tensor.shape(), " but tensors[0] has ", tensors[0].shape()));
    }
    layers.push_back(tensor.unsqueeze(dim));
  }
  return cat(layers, dim);
}

}  // namespace tensorsmith
