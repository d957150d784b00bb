#include "ops/rows.h"

#include <stdexcept>

#include "core/dtypes.h"
#include "core/text.h"
#include "ops/compute.h"
#include "tensorsmith/error.h"
#include "tensorsmith/factories.h"

namespace tensorsmith {

using namespace detail;

namespace {

Tensor with_a_dimension(const Tensor& tensor) {
  return tensor.dim() == 0 ? tensor.unsqueeze(0) : tensor;
}

Tensor dense_indices(const Tensor& index) {
  return index.to(DType::Int64).contiguous().view(Dims{-1});
}

void check_index_type(std::string_view operation, const Argument& index) {
  const DType dtype = index.tensor->dtype();
  if (dtype == DType::Int64 || dtype == DType::Int32) return;
  throw DTypeError(
      text(operation, ": ", index.name, " has dtype ", dtype, "; cast it with .long()"));
}

Tensor gather(std::string_view operation, const Tensor& input, std::int64_t dim,
              const Tensor& index) {
  const Tensor indices = dense_indices(index);
  std::vector<std::int64_t> values(indices.numel());
  indices.copy_to_host(values.data());
  for (const std::int64_t value : values) {
    if (value >= 0 && value < input.size(dim)) continue;
    throw std::out_of_range(text(operation, ": index ", value, " is out of range for dimension ",
                                 dim, " of size ", input.size(dim)));
  }
  Dims shape = input.shape();
  shape[dim] = indices.numel();
  Tensor out = empty(shape, input.dtype(), input.device());
  if (out.numel() == 0) return out;
  Dims along(shape.size(), 0);
  along[dim] = 1;
  const Tensor first_row = input.narrow(dim, 0, 1).expand(shape);
  const Tensor spread = indices.as_strided(shape, along);
  const std::array<const Tensor*, 3> tensors{&out, &first_row, &spread};
  const std::uint64_t width = itemsize(input.dtype());
  run_kernel(Traversal(tensors), tensors,
             kernels::GatherArgs{{}, input.strides()[dim] * width, width});
  return out;
}

}  // namespace

Tensor index_select(const Tensor& input, std::int64_t dim, const Tensor& index, Out out) {
  std::vector<Argument> arguments{{"input", &input}, {"index", &index}};
  if (out) arguments.push_back({"out", &*out});
  check_have_data("index_select", arguments);
  check_index_type("index_select", {"index", &index});
  dim = wrap_dim("index_select", dim, input.dim());
  if (index.dim() > 1 || (input.dim() == 0 && index.numel() != 1)) {
    throw std::invalid_argument(text("index_select: index has shape ", index.shape(),
                                     "; it must be a vector, with one element for a scalar input"));
  }
  Dims shape = input.shape();
  if (!shape.empty()) shape[dim] = index.numel();
  check_out("index_select", out, shape, input.dtype());
  return deliver(gather("index_select", with_a_dimension(input), dim, index).view(shape), out);
}

Tensor embedding(const Tensor& input, const Tensor& weight) {
  check_have_data("embedding", {{"weight", &weight}, {"input", &input}});
  check_index_type("embedding", {"input", &input});
  if (weight.dim() != 2) {
    throw std::invalid_argument(
        text("embedding: weight has shape ", weight.shape(), "; it must be a matrix"));
  }
  Dims shape = input.shape();
  shape.push_back(weight.size(1));
  return gather("embedding", weight, 0, input).view(shape);
}

Tensor detail::scatter_rows(const Tensor& rows, std::int64_t dim, const Tensor& index,
                            const Dims& shape) {
  const DType domain = domain_of(rows.dtype());
  const Tensor result = zeros(shape, domain, rows.device());
  if (rows.numel() == 0) return result.to(rows.dtype());
  const Tensor out = with_a_dimension(result);
  const Tensor in = with_a_dimension(rows).to(domain);
  const Tensor out_row = out.select(dim, 0);
  const Tensor in_row = in.select(dim, 0);
  const Tensor indices = dense_indices(index)[0].expand(out_row.shape());
  const std::array<const Tensor*, 3> tensors{&out_row, &in_row, &indices};
  const std::uint64_t width = itemsize(domain);
  run_kernel(Traversal(tensors), tensors,
             kernels::ScatterArgs{{},
                                  static_cast<std::uint64_t>(index.numel()),
                                  out.strides()[dim] * width,
                                  in.strides()[dim] * width,
                                  kernel_type(domain)});
  return result.to(rows.dtype());
}

}  // namespace tensorsmith
