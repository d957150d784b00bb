#include <algorithm>
#include <numeric>
#include <stdexcept>

#include "core/checked.h"
#include "core/text.h"
#include "ops/checks.h"
#include "tensorsmith/factories.h"
#include "tensorsmith/tensor.h"

namespace tensorsmith {

using detail::text;
using detail::wrap_dim;

namespace {

// For operations that need the dimension to exist, which a scalar's does not.
std::int64_t existing_dim(std::string_view operation, std::int64_t dim, const Layout& layout) {
  if (layout.rank() == 0) {
    throw std::out_of_range(text(operation, ": a tensor of shape [] has no dimension ", dim));
  }
  return wrap_dim(operation, dim, layout.rank());
}

Layout select_in(const Layout& layout, std::int64_t dim, std::int64_t index,
                 std::int64_t shown_dim) {
  const std::int64_t size = layout.sizes()[dim];
  if (index < -size || index >= size) {
    throw std::out_of_range(
        text("index ", index, " is out of range for dimension ", shown_dim, " of size ", size));
  }
  return layout.selected(dim, index < 0 ? index + size : index);
}

Layout slice_in(const Layout& layout, std::int64_t dim, const Slice& range) {
  if (range.step <= 0) {
    throw std::invalid_argument(text("a slice's step must be positive, not ", range.step));
  }
  const std::int64_t size = layout.sizes()[dim];
  const auto clamp = [&](std::int64_t at) {
    return std::clamp<std::int64_t>(at < 0 ? at + size : at, 0, size);
  };
  const std::int64_t start = clamp(range.start.value_or(0));
  const std::int64_t stop = clamp(range.stop.value_or(size));
  return layout.sliced(dim, start, stop > start ? (stop - start - 1) / range.step + 1 : 0,
                       range.step);
}

// Replaces a -1 by the size that keeps the number of elements.
Dims infer_sizes(std::string_view operation, const Dims& given, const Layout& layout) {
  Dims sizes = given;
  const auto unknown = std::find(sizes.begin(), sizes.end(), -1);
  if (unknown != sizes.end()) *unknown = 1;
  if (std::any_of(sizes.begin(), sizes.end(), [](std::int64_t size) { return size < 0; })) {
    throw std::invalid_argument(
        text(operation, ": the shape ", given, " may have one -1 and no other negative size"));
  }
  const std::int64_t known = Layout(sizes).numel();
  const bool inferred = unknown != sizes.end();
  if (inferred ? known == 0 || layout.numel() % known != 0 : known != layout.numel()) {
    throw std::invalid_argument(text(operation, ": the shape ", given, " does not fit the ",
                                     layout.numel(), " elements of shape ", layout.sizes()));
  }
  if (inferred) *unknown = layout.numel() / known;
  return sizes;
}

}  // namespace

std::int64_t Tensor::size(std::int64_t dim) const {
  return shape()[existing_dim("size", dim, layout_)];
}

Tensor Tensor::index(const std::vector<Index>& indices) const {
  std::int64_t consumed = 0;
  int ellipses = 0;
  for (const Index& item : indices) {
    ellipses += std::holds_alternative<Ellipsis>(item) ? 1 : 0;
    if (std::holds_alternative<std::int64_t>(item) || std::holds_alternative<Slice>(item)) {
      ++consumed;
    }
  }
  if (ellipses > 1) throw std::out_of_range("an index can have only one ellipsis");
  if (consumed > dim()) {
    throw std::out_of_range(text(consumed, " indices are too many for shape ", shape()));
  }
  Layout layout = layout_;
  std::int64_t at = 0;
  std::int64_t original = 0;
  for (const Index& item : indices) {
    if (const auto* position = std::get_if<std::int64_t>(&item)) {
      layout = select_in(layout, at, *position, original++);
    } else if (const auto* range = std::get_if<Slice>(&item)) {
      layout = slice_in(layout, at++, *range);
      ++original;
    } else if (std::holds_alternative<NewAxis>(item)) {
      layout = layout.unsqueezed(at++);
    } else {
      at += dim() - consumed;
      original += dim() - consumed;
    }
  }
  return {storage_, dtype_, std::move(layout)};
}

Tensor Tensor::select(std::int64_t dim, std::int64_t index) const {
  dim = existing_dim("select", dim, layout_);
  return {storage_, dtype_, select_in(layout_, dim, index, dim)};
}

Tensor Tensor::slice(std::int64_t dim, const Slice& range) const {
  return {storage_, dtype_, slice_in(layout_, existing_dim("slice", dim, layout_), range)};
}

Tensor Tensor::narrow(std::int64_t dim, std::int64_t start, std::int64_t length) const {
  dim = existing_dim("narrow", dim, layout_);
  const std::int64_t size = shape()[dim];
  const std::int64_t first = start < 0 ? start + size : start;
  if (first < 0 || first > size || length < 0 || length > size - first) {
    throw std::out_of_range(text("narrow: ", length, " elements from ", start,
                                 " do not fit dimension ", dim, " of size ", size));
  }
  return {storage_, dtype_, layout_.sliced(dim, first, length, 1)};
}

Tensor Tensor::transpose(std::int64_t dim0, std::int64_t dim1) const {
  dim0 = wrap_dim("transpose", dim0, dim());
  dim1 = wrap_dim("transpose", dim1, dim());
  if (dim0 == dim1) return *this;
  Dims order(dim());
  std::iota(order.begin(), order.end(), 0);
  std::swap(order[dim0], order[dim1]);
  return {storage_, dtype_, layout_.permuted(order)};
}

Tensor Tensor::permute(const Dims& dims) const {
  if (std::ssize(dims) != dim()) {
    throw std::invalid_argument(
        text("permute: ", dims, " must name each dimension of shape ", shape(), " once"));
  }
  return {storage_, dtype_, layout_.permuted(detail::wrap_dims("permute", dims, dim()))};
}

Tensor Tensor::expand(const Dims& sizes) const {
  Dims resolved = sizes;
  const std::int64_t added = std::ssize(sizes) - dim();
  for (std::int64_t d = 0; added >= 0 && d < dim(); ++d) {
    if (resolved[added + d] == -1) resolved[added + d] = shape()[d];
  }
  std::optional<Layout> layout = layout_.broadcast(resolved);
  if (!layout) {
    throw std::invalid_argument(text("expand: shape ", shape(), " cannot become ", sizes,
                                     "; only dimensions of size 1 can grow"));
  }
  return {storage_, dtype_, std::move(*layout)};
}

Tensor Tensor::squeeze() const {
  Dims all(dim());
  std::iota(all.begin(), all.end(), 0);
  return squeeze(all);
}

Tensor Tensor::squeeze(const Dims& dims) const {
  Dims chosen = detail::wrap_dims("squeeze", dims, dim());
  std::sort(chosen.rbegin(), chosen.rend());
  Layout layout = layout_;
  for (const std::int64_t d : chosen) {
    if (d < dim() && shape()[d] == 1) layout = layout.selected(d, 0);
  }
  return {storage_, dtype_, std::move(layout)};
}

Tensor Tensor::unsqueeze(std::int64_t dim) const {
  return {storage_, dtype_, layout_.unsqueezed(wrap_dim("unsqueeze", dim, layout_.rank() + 1))};
}

Tensor Tensor::view(const Dims& sizes) const {
  std::optional<Layout> layout = layout_.reshaped(infer_sizes("view", sizes, layout_));
  if (!layout) {
    throw std::invalid_argument(text("view: shape ", shape(), " with strides ", strides(),
                                     " cannot be viewed as ", sizes,
                                     "; use reshape(), which copies"));
  }
  return {storage_, dtype_, std::move(*layout)};
}

Tensor Tensor::view(DType dtype) const {
  std::optional<Layout> layout = layout_.reinterpreted(itemsize(dtype_), itemsize(dtype));
  if (!layout) {
    throw std::invalid_argument(text(
        "view: ", dtype_, " of shape ", shape(), ", strides ", strides(), " and offset ",
        storage_offset(), " cannot be viewed as ", dtype, "; the last dimension must be dense, ",
        "and it, the other strides and the offset must be whole ", dtype, " elements"));
  }
  return {storage_, dtype, std::move(*layout)};
}

Tensor Tensor::diagonal(std::int64_t offset, std::int64_t dim1, std::int64_t dim2) const {
  const Dims dims = detail::wrap_dims("diagonal", {dim1, dim2}, dim());
  return {storage_, dtype_, layout_.diagonal(offset, dims[0], dims[1])};
}

Tensor Tensor::as_strided(const Dims& sizes, const Dims& strides,
                          std::optional<std::int64_t> storage_offset) const {
  return {storage_, dtype_, Layout(sizes, strides, storage_offset.value_or(layout_.offset()))};
}

std::vector<Tensor> Tensor::split(std::int64_t size, std::int64_t dim) const {
  const std::int64_t total = shape()[existing_dim("split", dim, layout_)];
  if (size < 0 || (size == 0 && total > 0)) {
    throw std::invalid_argument(text("split: cannot cut ", total, " into parts of ", size));
  }
  if (total == 0) return {*this};
  Dims sizes(total / size, size);
  if (total % size != 0) sizes.push_back(total % size);
  return split_with_sizes(sizes, dim);
}

std::vector<Tensor> Tensor::split_with_sizes(const Dims& sizes, std::int64_t dim) const {
  const std::int64_t total = shape()[existing_dim("split", dim, layout_)];
  if (std::accumulate(sizes.begin(), sizes.end(), std::int64_t{0}, detail::checked_add) != total) {
    throw std::invalid_argument(text("split: the sizes ", sizes, " must add up to ", total,
                                     ", the size of dimension ", dim));
  }
  std::vector<Tensor> parts;
  std::int64_t start = 0;
  for (const std::int64_t size : sizes) {
    parts.push_back(narrow(dim, start, size));
    start += size;
  }
  return parts;
}

std::vector<Tensor> Tensor::chunk(std::int64_t chunks, std::int64_t dim) const {
  if (chunks <= 0) throw std::invalid_argument(text("chunk: cannot make ", chunks, " chunks"));
  const std::int64_t total = shape()[existing_dim("chunk", dim, layout_)];
  if (total == 0) return split_with_sizes(Dims(chunks, 0), dim);
  return split((total - 1) / chunks + 1, dim);
}

Tensor Tensor::reshape(const Dims& sizes) const {
  const Dims resolved = infer_sizes("reshape", sizes, layout_);
  std::optional<Layout> layout = layout_.reshaped(resolved);
  return layout ? Tensor(storage_, dtype_, std::move(*layout)) : contiguous().view(resolved);
}

Tensor Tensor::flatten(std::int64_t start_dim, std::int64_t end_dim) const {
  const std::int64_t first = wrap_dim("flatten", start_dim, dim());
  const std::int64_t last = wrap_dim("flatten", end_dim, dim());
  if (first > last) {
    throw std::invalid_argument(
        text("flatten: start_dim ", start_dim, " comes after end_dim ", end_dim));
  }
  if (dim() == 0) return unsqueeze(0);
  Dims sizes = shape();
  for (std::int64_t d = first + 1; d <= last; ++d) sizes[first] *= sizes[d];
  sizes.erase(sizes.begin() + first + 1, sizes.begin() + last + 1);
  return reshape(sizes);
}

}  // namespace tensorsmith
