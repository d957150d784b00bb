// Gives a matrix product to the device's library, in pieces if need be, or else to a kernel.
#include "core/dtypes.h"
#include "ops/compute.h"
#include "ops/library.h"
#include "ops/matmul.h"
#include "tensorsmith/factories.h"

namespace tensorsmith::detail {
namespace {

Tensor as_blas_matrix(const Tensor& tensor) {
  const Array array = array_of(tensor);
  const int dense = array.is_transposed() ? 1 : 2;
  const bool fits = array.strides[dense] == 1 && array.leading_dimension() >= array.sizes[dense];
  return fits ? tensor : tensor.clone().contiguous();
}

void multiply_with_kernel(const Tensor& out, const Tensor& a, const Tensor& b, bool accumulate) {
  const Tensor rows = a.narrow(-1, 0, 1).expand(out.shape());
  const Tensor columns = b.narrow(-2, 0, 1).expand(out.shape());
  const std::array<const Tensor*, 3> tensors{&out, &rows, &columns};
  const std::uint64_t width = itemsize(out.dtype());
  run_kernel(Traversal(tensors), tensors,
             kernels::ProductArgs{{},
                                  static_cast<std::uint64_t>(a.size(-1)),
                                  a.strides().back() * width,
                                  b.strides()[b.dim() - 2] * width,
                                  kernel_type(out.dtype()),
                                  accumulate ? 1U : 0U});
}

bool multiply_with_library(const Tensor& out, const Tensor& a, const Tensor& b, bool accumulate) {
  const std::vector<Tensor> factors{as_blas_matrix(a), as_blas_matrix(b)};
  if (try_call(accumulate ? Routine::AddProduct : Routine::Product, factors, {out})) return true;
  if (!accumulate || !is_offered(Routine::Product, factors, {out})) return false;
  const Tensor product = empty(out.shape(), out.dtype(), out.device());
  try_call(Routine::Product, factors, {product});
  add(out, product, 1, out);
  return true;
}

// `out` may be any view, and may be float32 where the factors have 16 bits.
void multiply(const Tensor& out, const Tensor& a, const Tensor& b, bool accumulate);

void multiply_in_float32(const Tensor& out, const Tensor& a, const Tensor& b, bool accumulate) {
  const Tensor wide = accumulate ? out.to(DType::Float32).contiguous()
                                 : empty(out.shape(), DType::Float32, out.device());
  multiply(wide, a, b, accumulate);
  out.copy_(wide);
}

void multiply_halves(ProductSide side, const Tensor& out, const Tensor& a, const Tensor& b,
                     bool accumulate) {
  for (const bool second : {false, true}) {
    const auto half = [&](const Tensor& tensor, std::int64_t dim) {
      const std::int64_t size = tensor.size(dim);
      return second ? tensor.narrow(dim, size / 2, size - size / 2)
                    : tensor.narrow(dim, 0, size / 2);
    };
    switch (side) {
      case ProductSide::Batch: multiply(half(out, 0), half(a, 0), half(b, 0), accumulate); break;
      case ProductSide::Rows: multiply(half(out, -2), half(a, -2), b, accumulate); break;
      case ProductSide::Terms: multiply(out, half(a, -1), half(b, -2), accumulate || second); break;
      case ProductSide::Columns: multiply(half(out, -1), a, half(b, -1), accumulate); break;
    }
  }
}

void multiply(const Tensor& out, const Tensor& a, const Tensor& b, bool accumulate) {
  const bool is_narrow = domain_of(out.dtype()) != out.dtype();
  const ProductShape shape{a.dim() == 3 ? a.size(0) : 1, a.size(-2), a.size(-1), b.size(-1)};
  if (const auto side = runtime_of(out).backend->side_to_halve(shape, out.dtype())) {
    // A part of a sum must not be rounded to 16 bits.
    if (side == ProductSide::Terms && is_narrow) return multiply_in_float32(out, a, b, accumulate);
    return multiply_halves(*side, out, a, b, accumulate);
  }
  const Tensor left = a.to(out.dtype());
  const Tensor right = b.to(out.dtype());
  if (multiply_with_library(out, left, right, accumulate)) return;
  if (is_narrow) return multiply_in_float32(out, a, b, accumulate);
  multiply_with_kernel(out, left, right, accumulate);
}

}  // namespace

void multiply_into(const Tensor& out, const Tensor& a, const Tensor& b, bool accumulate) {
  if (out.numel() == 0) return;
  if (a.size(-1) == 0) {
    if (!accumulate) out.zero_();
  } else if (is_floating_point(out.dtype())) {
    multiply(out, a, b, accumulate);
  } else {
    multiply_with_kernel(out, a, b, accumulate);
  }
}

}  // namespace tensorsmith::detail
