#include "ops/reduce.h"

#include <algorithm>
#include <limits>
#include <numeric>
#include <stdexcept>

#include "core/checked.h"
#include "core/dtypes.h"
#include "core/text.h"
#include "kernels/reduce_packs.h"
#include "ops/compute.h"
#include "tensorsmith/error.h"
#include "tensorsmith/factories.h"

namespace tensorsmith {

using namespace detail;

namespace {

using kernels::kLargest;
using kernels::kSmallest;
using kernels::kSum;

// How many elements one thread folds in a pass, and how many one team does.
constexpr std::uint64_t kFanIn = 32;
constexpr std::uint64_t kRun = kernels::kLongestRun;

// [outer, n, inner], dense and not empty, to [outer, fewer, inner] in the domain's dtype.
Tensor fold_once(std::uint32_t op, const Tensor& in) {
  const std::uint64_t outer = in.size(0);
  const std::uint64_t inner = in.size(2);
  const DType domain = domain_of(in.dtype());
  // A team folds a run of neighbours. Threads that work alone interleave, to read side by side.
  const bool by_runs =
      inner == 1 && domain == DType::Float32 && runtime_of(in).traits.has_threadgroups;
  const auto parts = static_cast<std::int64_t>(ceil_div(in.size(1), by_runs ? kRun : kFanIn));
  const Tensor out = empty({in.size(0), parts, in.size(2)}, domain, in.device());
  const std::uint64_t width = parts * inner;
  const std::uint64_t in_size = itemsize(in.dtype());
  const std::uint64_t out_size = itemsize(domain);
  const std::uint64_t length = in.size(1) * inner * in_size;
  const std::uint64_t span = by_runs ? std::min(length, kRun * in_size) : length;
  const std::array<const Tensor*, 2> tensors{&out, &in};
  const Traversal traversal(tensors, {{width, {out_size, 0, by_runs ? span : in_size}},
                                      {outer, {width * out_size, length}}});
  run_kernel(traversal, tensors,
             kernels::ReduceArgs{{},
                                 by_runs ? in_size : width * in_size,
                                 length,
                                 span,
                                 kernel_type(in.dtype()),
                                 kernel_type(domain),
                                 op,
                                 1});
  return out;
}

Tensor fold_middle(std::uint32_t op, const Tensor& in) {
  Tensor folded = fold_once(op, in);
  while (folded.size(1) > 1) folded = fold_once(op, folded);
  return folded;
}

/// Which dimensions a reduction removes, and what remains.
class Reducer {
 public:
  Reducer(std::string_view operation, const Tensor& input, const Dims& dims, bool keepdim, Out out)
      : operation_(operation), out_(out) {
    check_arguments(operation, {{"input", &input}}, out);
    const Dims wrapped = wrap_dims(operation, dims, input.dim());
    for (std::int64_t d = 0; d < input.dim(); ++d) {
      const bool folded = dims.empty() || std::ranges::count(wrapped, d) > 0;
      (folded ? folded_ : kept_).push_back(d);
      if (folded) count_ *= input.size(d);
      if (!folded || keepdim) shape_.push_back(folded ? 1 : input.size(d));
    }
  }

  std::int64_t count() const { return count_; }
  void expect(DType dtype) const { check_out(operation_, out_, shape_, dtype); }
  Tensor finish(const Tensor& result, DType dtype) const { return deliver(result.to(dtype), out_); }

  void refuse_empty() const {
    if (count_ > 0) return;
    throw std::out_of_range(text(operation_, ": a dimension of size 0 has no extreme value"));
  }

  Tensor fold(std::uint32_t op, const Tensor& input) const {
    if (input.numel() == 0) return zeros(shape_, domain_of(input.dtype()), input.device());
    return fold_middle(op, as_three(input)).view(shape_);
  }

 private:
  Tensor as_three(const Tensor& input) const {
    if (count_ == input.numel() && input.layout().is_dense()) {
      return {input.storage(), input.dtype(),
              Layout({1, count_, 1}, {count_, 1, 1}, input.storage_offset())};
    }
    const bool adjacent = folded_.back() - folded_.front() + 1 == std::ssize(folded_);
    if (adjacent && input.is_contiguous()) {
      const auto* sizes = input.shape().data();
      return input.view(
          {std::accumulate(sizes, sizes + folded_[0], std::int64_t{1}, std::multiplies()), count_,
           -1});
    }
    Dims order = folded_;
    order.insert(order.end(), kept_.begin(), kept_.end());
    return input.permute(order).contiguous().view({1, count_, -1});
  }

  std::string_view operation_;
  Out out_;
  Dims folded_;
  Dims kept_;
  Dims shape_;
  std::int64_t count_ = 1;
};

Tensor extreme(std::string_view operation, std::uint32_t op, const Tensor& input, const Dims& dims,
               bool keepdim, Out out) {
  const Reducer reducer(operation, input, dims, keepdim, out);
  reducer.refuse_empty();
  reducer.expect(input.dtype());
  return reducer.finish(reducer.fold(op, input), input.dtype());
}

Tensor quantify(std::string_view operation, std::uint32_t op, const Tensor& input, const Dims& dims,
                bool keepdim, Out out) {
  const Reducer reducer(operation, input, dims, keepdim, out);
  const DType dtype = input.dtype() == DType::UInt8 ? DType::UInt8 : DType::Bool;
  reducer.expect(DType::Bool);
  const Tensor result = reducer.fold(op, input.to(DType::Bool));
  if (reducer.count() == 0 && op == kSmallest) result.fill_(1);
  return reducer.finish(result, dtype);
}

// The extreme values, and their first positions, which go to `out`.
std::pair<Tensor, Tensor> locate(std::string_view operation, std::uint32_t op, const Tensor& input,
                                 std::optional<std::int64_t> dim, bool keepdim, Out out) {
  const Reducer reducer(operation, input, dim ? Dims{*dim} : Dims{}, keepdim, out);
  reducer.refuse_empty();
  reducer.expect(DType::Int64);
  const bool along_one = dim && input.dim() > 0;
  Dims spread = along_one ? Dims(input.dim(), 1) : input.shape();
  if (along_one) spread[wrap_dim(operation, *dim, input.dim())] = reducer.count();
  const Tensor positions = arange(0, reducer.count(), 1, DType::Int64, input.device()).view(spread);
  const Tensor best = extreme(operation, op, input, dim ? Dims{*dim} : Dims{}, true, {});
  const Tensor found = holds_extreme(input, best);
  const Tensor first = reducer.fold(kSmallest, where(found, positions, reducer.count()));
  return {best.view(first.shape()), reducer.finish(first, DType::Int64)};
}

// The input less its largest value along `dim`, so that no exponential overflows.
Tensor shifted(std::string_view operation, const Tensor& input, std::int64_t dim, Out out) {
  check_arguments(operation, {{"input", &input}}, out);
  check_floating(operation, {"input", &input});
  check_out(operation, out, input.shape(), input.dtype());
  wrap_dim(operation, dim, input.dim());
  const Tensor wide = input.to(domain_of(input.dtype()));
  return input.numel() == 0 ? wide.clone() : sub(wide, amax(wide, {dim}, true));
}

}  // namespace

Tensor sum(const Tensor& input, const Dims& dims, bool keepdim, std::optional<DType> dtype,
           Out out) {
  const Reducer reducer("sum", input, dims, keepdim, out);
  const DType result =
      dtype.value_or(is_floating_point(input.dtype()) ? input.dtype() : DType::Int64);
  check_computable("sum", "the result", result, input.device());
  reducer.expect(result);
  return reducer.finish(reducer.fold(kSum, dtype ? input.to(*dtype) : input), result);
}

Tensor mean(const Tensor& input, const Dims& dims, bool keepdim, std::optional<DType> dtype,
            Out out) {
  const Reducer reducer("mean", input, dims, keepdim, out);
  const DType result = dtype.value_or(input.dtype());
  check_computable("mean", "the result", result, input.device());
  const Tensor cast = input.to(result);
  check_floating("mean", {"input", &cast});
  reducer.expect(result);
  return reducer.finish(div(reducer.fold(kSum, cast), reducer.count()), result);
}

Tensor amax(const Tensor& input, const Dims& dims, bool keepdim, Out out) {
  return extreme("max", kLargest, input, dims, keepdim, out);
}

Tensor amin(const Tensor& input, const Dims& dims, bool keepdim, Out out) {
  return extreme("min", kSmallest, input, dims, keepdim, out);
}

Tensor any(const Tensor& input, const Dims& dims, bool keepdim, Out out) {
  return quantify("any", kLargest, input, dims, keepdim, out);
}

Tensor all(const Tensor& input, const Dims& dims, bool keepdim, Out out) {
  return quantify("all", kSmallest, input, dims, keepdim, out);
}

Tensor argmax(const Tensor& input, std::optional<std::int64_t> dim, bool keepdim, Out out) {
  return locate("argmax", kLargest, input, dim, keepdim, out).second;
}

Tensor argmin(const Tensor& input, std::optional<std::int64_t> dim, bool keepdim, Out out) {
  return locate("argmin", kSmallest, input, dim, keepdim, out).second;
}

std::pair<Tensor, Tensor> detail::extremes_along(bool largest, const Tensor& input,
                                                 std::int64_t dim, bool keepdim) {
  return locate(largest ? "max" : "min", largest ? kLargest : kSmallest, input, dim, keepdim, {});
}

Tensor softmax(const Tensor& input, std::int64_t dim, Out out) {
  const Tensor values = shifted("softmax", input, dim, out);
  exp(values, values);
  return deliver(div(values, sum(values, {dim}, true), Rounding::None, values).to(input.dtype()),
                 out);
}

Tensor log_softmax(const Tensor& input, std::int64_t dim, Out out) {
  const Tensor values = shifted("log_softmax", input, dim, out);
  return deliver(sub(values, log(sum(exp(values), {dim}, true)), 1, values).to(input.dtype()), out);
}

}  // namespace tensorsmith
