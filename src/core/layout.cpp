#include "tensorsmith/layout.h"

#include <algorithm>
#include <numeric>
#include <stdexcept>

#include "core/checked.h"
#include "core/text.h"

namespace tensorsmith {

using detail::checked_add;
using detail::checked_mul;
using detail::text;

namespace {

constexpr std::size_t kMaxRank = 64;

Dims row_major_strides(const Dims& sizes) {
  Dims strides(sizes.size());
  std::int64_t stride = 1;
  for (std::size_t d = sizes.size(); d-- > 0;) {
    strides[d] = stride;
    stride = checked_mul(stride, std::max<std::int64_t>(sizes[d], 1));
  }
  return strides;
}

// The dimensions longer than 1, by rising stride. Later dimensions go first among equals.
std::vector<std::size_t> fastest_first(const Dims& sizes, const Dims& strides) {
  std::vector<std::size_t> order;
  for (std::size_t d = sizes.size(); d-- > 0;) {
    if (sizes[d] > 1) order.push_back(d);
  }
  std::sort(order.begin(), order.end(), [&](std::size_t a, std::size_t b) {
    return strides[a] != strides[b] ? strides[a] < strides[b] : a > b;
  });
  return order;
}

}  // namespace

Layout::Layout(const Dims& sizes) : Layout(sizes, row_major_strides(sizes), 0) {}

Layout::Layout(Dims sizes, Dims strides, std::int64_t offset)
    : sizes_(std::move(sizes)), strides_(std::move(strides)), offset_(offset) {
  if (sizes_.size() > kMaxRank) {
    throw std::invalid_argument(
        text("a tensor has at most ", kMaxRank, " dimensions, not ", sizes_.size()));
  }
  if (sizes_.size() != strides_.size()) {
    throw std::invalid_argument(
        text("sizes ", sizes_, " and strides ", strides_, " differ in length"));
  }
  if (offset < 0) throw std::invalid_argument(text("the offset ", offset, " is negative"));
  bool empty = false;
  for (std::size_t d = 0; d < sizes_.size(); ++d) {
    if (sizes_[d] < 0) throw std::invalid_argument(text("the shape ", sizes_, " is negative"));
    if (strides_[d] < 0) throw std::invalid_argument(text("strides ", strides_, " are negative"));
    empty = empty || sizes_[d] == 0;
    if (sizes_[d] == 0) continue;
    numel_ = checked_mul(numel_, sizes_[d]);
    extent_ = checked_add(extent_, checked_mul(sizes_[d] - 1, strides_[d]));
  }
  checked_add(offset_, extent_);
  if (empty) numel_ = extent_ = 0;
}

bool Layout::is_contiguous() const {
  if (numel_ == 0) return true;
  std::int64_t expected = 1;
  for (std::size_t d = sizes_.size(); d-- > 0;) {
    if (sizes_[d] != 1 && strides_[d] != expected) return false;
    expected *= sizes_[d];
  }
  return true;
}

bool Layout::is_dense() const {
  if (numel_ != extent_) return false;
  if (is_contiguous()) return true;
  std::int64_t expected = 1;
  for (const std::size_t d : fastest_first(sizes_, strides_)) {
    if (strides_[d] != expected) return false;
    expected *= sizes_[d];
  }
  return true;
}

bool Layout::overlaps_itself() const {
  if (numel_ > extent_) return true;
  if (is_contiguous()) return false;
  std::vector<std::size_t> order = fastest_first(sizes_, strides_);
  // A dimension that steps over everything below it cannot cause a collision.
  std::int64_t reach = extent_;
  while (!order.empty()) {
    const std::int64_t below = reach - (sizes_[order.back()] - 1) * strides_[order.back()];
    if (strides_[order.back()] < below) break;
    reach = below;
    order.pop_back();
  }
  if (order.empty()) return false;
  // Interleaved dimensions, which only as_strided makes: visit their elements.
  std::vector<bool> taken(reach);
  Dims index(order.size());
  for (std::int64_t at = 0; !taken[at];) {
    taken[at] = true;
    std::size_t k = 0;
    for (; k < order.size() && ++index[k] == sizes_[order[k]]; ++k) {
      at -= (index[k] - 1) * strides_[order[k]];
      index[k] = 0;
    }
    if (k == order.size()) return false;
    at += strides_[order[k]];
  }
  return true;
}

Layout Layout::packed() const {
  if (is_dense()) return {sizes_, strides_, 0};
  // Repeated dimensions have no order of their own, so they keep their places.
  std::vector<std::size_t> order(sizes_.size());
  std::iota(order.rbegin(), order.rend(), 0);
  std::vector<std::size_t> ordered = fastest_first(sizes_, strides_);
  std::erase_if(ordered, [&](std::size_t d) { return strides_[d] == 0; });
  auto next = ordered.begin();
  for (std::size_t& d : order) {
    if (sizes_[d] > 1 && strides_[d] != 0) d = *next++;
  }
  Dims strides(sizes_.size());
  std::int64_t stride = 1;
  for (const std::size_t d : order) {
    strides[d] = stride;
    stride *= sizes_[d];
  }
  return {sizes_, std::move(strides), 0};
}

std::optional<Layout> Layout::reshaped(const Dims& sizes) const {
  Layout result(sizes, row_major_strides(sizes), offset_);
  if (result.numel_ != numel_) return std::nullopt;
  if (is_contiguous()) return result;
  // Each new dimension takes its elements from a run of old ones that has a single stride.
  Dims strides(sizes.size());
  std::size_t old = sizes_.size();
  std::int64_t left = 1;
  std::int64_t stride = 1;
  for (std::size_t d = sizes.size(); d-- > 0;) {
    while (left % sizes[d] != 0) {
      if (sizes_[--old] == 1) continue;
      if (left == 1) stride = strides_[old];
      if (strides_[old] != checked_mul(stride, left)) return std::nullopt;
      left *= sizes_[old];
    }
    strides[d] = stride;
    left /= sizes[d];
    stride = checked_mul(stride, sizes[d]);
  }
  return Layout(sizes, std::move(strides), offset_);
}

std::optional<Layout> Layout::broadcast(const Dims& sizes) const {
  if (sizes.size() < sizes_.size()) return std::nullopt;
  const std::size_t added = sizes.size() - sizes_.size();
  Dims strides(sizes.size());
  for (std::size_t d = 0; d < sizes_.size(); ++d) {
    if (sizes_[d] == sizes[added + d]) {
      strides[added + d] = strides_[d];
    } else if (sizes_[d] != 1) {
      return std::nullopt;
    }
  }
  return Layout(sizes, std::move(strides), offset_);
}

std::optional<Layout> Layout::reinterpreted(std::int64_t from_itemsize,
                                            std::int64_t to_itemsize) const {
  if (from_itemsize == to_itemsize) return *this;
  if (sizes_.empty() || (strides_.back() != 1 && sizes_.back() > 1)) return std::nullopt;
  bool whole = true;
  const auto rescale = [&](std::int64_t elements) {
    const std::int64_t bytes = checked_mul(elements, from_itemsize);
    whole = whole && bytes % to_itemsize == 0;
    return bytes / to_itemsize;
  };
  Dims sizes = sizes_;
  Dims strides = strides_;
  sizes.back() = rescale(sizes.back());
  std::transform(strides.begin(), strides.end() - 1, strides.begin(), rescale);
  strides.back() = 1;
  const std::int64_t offset = rescale(offset_);
  if (!whole) return std::nullopt;
  return Layout(std::move(sizes), std::move(strides), offset);
}

Layout Layout::selected(std::int64_t dim, std::int64_t index) const {
  Dims sizes(sizes_.begin() + 1, sizes_.end());
  Dims strides(strides_.begin() + 1, strides_.end());
  std::copy_n(sizes_.begin(), dim, sizes.begin());
  std::copy_n(strides_.begin(), dim, strides.begin());
  return {std::move(sizes), std::move(strides), offset_ + index * strides_[dim]};
}

Layout Layout::sliced(std::int64_t dim, std::int64_t start, std::int64_t count,
                      std::int64_t step) const {
  Dims sizes = sizes_;
  Dims strides = strides_;
  sizes[dim] = count;
  // A step that is never taken may be as large as the caller likes.
  if (__builtin_mul_overflow(strides_[dim], step, &strides[dim])) strides[dim] = strides_[dim];
  return {std::move(sizes), std::move(strides),
          checked_add(offset_, checked_mul(start, strides_[dim]))};
}

Layout Layout::permuted(const Dims& order) const {
  Dims sizes(order.size());
  Dims strides(order.size());
  for (std::size_t d = 0; d < order.size(); ++d) {
    sizes[d] = sizes_[order[d]];
    strides[d] = strides_[order[d]];
  }
  return {std::move(sizes), std::move(strides), offset_};
}

Layout Layout::unsqueezed(std::int64_t dim) const {
  Dims sizes = sizes_;
  Dims strides = strides_;
  sizes.insert(sizes.begin() + dim, 1);
  strides.insert(strides.begin() + dim, dim < rank() ? checked_mul(sizes_[dim], strides_[dim]) : 1);
  return {std::move(sizes), std::move(strides), offset_};
}

Layout Layout::diagonal(std::int64_t shift, std::int64_t dim1, std::int64_t dim2) const {
  shift = std::clamp(shift, -sizes_[dim1], sizes_[dim2]);
  const std::int64_t row = std::max<std::int64_t>(-shift, 0);
  const std::int64_t column = std::max<std::int64_t>(shift, 0);
  const std::int64_t length = std::min(sizes_[dim1] - row, sizes_[dim2] - column);
  Dims sizes;
  Dims strides;
  for (std::int64_t d = 0; d < rank(); ++d) {
    if (d == dim1 || d == dim2) continue;
    sizes.push_back(sizes_[d]);
    strides.push_back(strides_[d]);
  }
  sizes.push_back(length);
  strides.push_back(checked_add(strides_[dim1], strides_[dim2]));
  const std::int64_t skipped = length > 0 ? row * strides_[dim1] + column * strides_[dim2] : 0;
  return {std::move(sizes), std::move(strides), offset_ + skipped};
}

}  // namespace tensorsmith
