#include "core/traversal.h"

#include <algorithm>

#include "core/memory.h"

namespace tensorsmith::detail {

Address address_of(const Tensor& tensor) {
  const auto skipped = static_cast<std::uint64_t>(tensor.storage_offset());
  return tensor.storage().memory().address() + skipped * itemsize(tensor.dtype());
}

bool may_share_bytes(const Tensor& a, const Tensor& b) {
  if (a.numel() == 0 || b.numel() == 0) return false;
  const Address first = address_of(a);
  const Address second = address_of(b);
  return first.buffer == second.buffer &&
         first.offset < second.offset + b.layout().extent() * itemsize(b.dtype()) &&
         second.offset < first.offset + a.layout().extent() * itemsize(a.dtype());
}

Traversal::Traversal(std::span<const Tensor* const> tensors, std::vector<Axis> given)
    : axes(std::move(given)) {
  std::erase_if(axes, [](const Axis& axis) { return axis.size == 1; });
  for (std::size_t k = 0; k < tensors.size(); ++k) {
    if (tensors[k] != nullptr) offsets[k] = address_of(*tensors[k]).offset;
  }
}

Traversal::Traversal(std::span<const Tensor* const> tensors) : Traversal(tensors, {}) {
  const Dims& shape = tensors[0]->shape();
  axes.reserve(shape.size() + 1);
  for (std::size_t d = shape.size(); d-- > 0;) {
    if (shape[d] == 1) continue;
    Axis& axis = axes.emplace_back(Axis{static_cast<std::uint64_t>(shape[d]), {}});
    for (std::size_t k = 0; k < tensors.size(); ++k) {
      if (tensors[k] == nullptr) continue;
      axis.strides[k] = tensors[k]->strides()[d] * itemsize(tensors[k]->dtype());
    }
  }
  std::sort(axes.begin(), axes.end(),
            [](const Axis& a, const Axis& b) { return a.strides < b.strides; });
  std::size_t kept = 0;
  for (const Axis& axis : axes) {
    bool continues = kept > 0;
    for (std::size_t k = 0; continues && k < tensors.size(); ++k) {
      continues = axis.strides[k] == axes[kept - 1].strides[k] * axes[kept - 1].size;
    }
    if (continues) {
      axes[kept - 1].size *= axis.size;
    } else {
      axes[kept++] = axis;
    }
  }
  axes.resize(kept);
}

std::uint64_t Traversal::alignment(std::size_t first_axis) const {
  std::uint64_t bits = 16;
  for (const std::uint64_t offset : offsets) bits |= offset;
  for (std::size_t d = first_axis; d < axes.size(); ++d) {
    for (const std::uint64_t stride : axes[d].strides) bits |= stride;
  }
  return bits & (0 - bits);
}

void Traversal::for_each_walk(const std::function<void(const kernels::Walk&)>& launch) const {
  const std::size_t inner = std::min<std::size_t>(axes.size(), kernels::kMaxDims);
  kernels::Walk walk{};
  walk.count = 1;
  walk.rank = std::max<std::size_t>(inner, 1);
  walk.sizes[0] = 1;
  for (std::size_t d = 0; d < inner; ++d) {
    walk.count *= axes[d].size;
    walk.sizes[d] = axes[d].size;
    for (std::size_t k = 0; k < offsets.size(); ++k) walk.strides[k][d] = axes[d].strides[k];
  }
  std::uint64_t launches = 1;
  for (std::size_t d = inner; d < axes.size(); ++d) launches *= axes[d].size;
  for (std::uint64_t outer = 0; outer < launches; ++outer) {
    std::copy(offsets.begin(), offsets.end(), walk.offsets);
    std::uint64_t rest = outer;
    for (std::size_t d = inner; d < axes.size(); ++d) {
      for (std::size_t k = 0; k < offsets.size(); ++k) {
        walk.offsets[k] += (rest % axes[d].size) * axes[d].strides[k];
      }
      rest /= axes[d].size;
    }
    launch(walk);
  }
}

}  // namespace tensorsmith::detail
