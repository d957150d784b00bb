#include <algorithm>
#include <cstring>

#include "core/checked.h"
#include "core/element.h"
#include "core/memory.h"
#include "core/traversal.h"
#include "ops/byte_ranges.h"
#include "tensorsmith/tensor.h"

namespace tensorsmith {
namespace detail {
namespace {

// Decided on the bits: -0.0 is not a zero byte repeated, and int32 -1 is 0xff repeated.
bool is_byte_fill(const Tensor& out, const ElementBytes& element, const Traits& traits) {
  const auto* end = element.begin() + itemsize(out.dtype());
  return std::all_of(element.begin(), end, [&](std::byte byte) { return byte == element[0]; }) &&
         out.layout().is_dense() &&
         (address_of(out).offset | out.nbytes()) % traits.byte_alignment == 0;
}

void fill_with_kernel(Queue& queue, const Tensor& out, const ElementBytes& element) {
  kernels::FillArgs args{};
  args.width = itemsize(out.dtype());
  ElementBytes pattern{};
  for (std::size_t i = 0; i < pattern.size(); ++i) pattern[i] = element[i & (args.width - 1)];
  std::memcpy(args.pattern, pattern.data(), pattern.size());

  const Tensor* const operand = &out;
  Traversal traversal({&operand, 1});
  auto& axes = traversal.axes;
  std::erase_if(axes, [](const Traversal::Axis& axis) { return axis.strides[0] == 0; });
  args.run_bytes = args.width;
  if (!axes.empty() && axes.front().strides[0] == args.width) {
    args.run_bytes *= axes.front().size;
    axes.erase(axes.begin());
  }
  const std::uint64_t worst_lead = 16 - traversal.alignment(0);
  const std::uint64_t chunks = ceil_div(worst_lead + args.run_bytes, 16);
  if (chunks > 1) axes.insert(axes.begin(), {chunks, {0, 16}});

  void* buffer = address_of(out).buffer;
  traversal.for_each_walk([&](const kernels::Walk& walk) {
    args.walk = walk;
    queue.fill(buffer, args);
  });
}

void fill(const Tensor& out, const ElementBytes& element) {
  if (out.numel() == 0 || is_meta(out)) return;
  Runtime& runtime = runtime_of(out);
  const bool by_bytes = is_byte_fill(out, element, runtime.traits);
  const Access access = writes(out);
  runtime.enqueue({&access, 1}, [&](Queue& queue) {
    if (!by_bytes) return fill_with_kernel(queue, out, element);
    for_each_byte_range(out.nbytes(), [&](std::uint64_t at, std::uint64_t size) {
      queue.fill_bytes(address_of(out) + at, size, static_cast<std::uint8_t>(element[0]));
    });
  });
  ++(by_bytes ? runtime.byte_fills : runtime.kernel_fills);
}

}  // namespace
}  // namespace detail

const Tensor& Tensor::fill_(const Scalar& value) const {
  detail::fill(*this, detail::encode("fill_", value, dtype_));
  return *this;
}

const Tensor& Tensor::zero_() const {
  detail::fill(*this, {});
  return *this;
}

}  // namespace tensorsmith
