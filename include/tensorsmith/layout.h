#pragma once

#include <cstdint>
#include <optional>
#include <vector>

namespace tensorsmith {

/// Sizes, strides or dimension numbers.
using Dims = std::vector<std::int64_t>;

/// Where a tensor's elements lie in its storage, counted in elements. All view arithmetic is here,
/// and construction refuses any layout whose arithmetic would leave 64 bits.
class Layout {
 public:
  /// A single element at offset 0.
  Layout() = default;
  /// Row-major.
  explicit Layout(const Dims& sizes);
  Layout(Dims sizes, Dims strides, std::int64_t offset);

  const Dims& sizes() const { return sizes_; }
  const Dims& strides() const { return strides_; }
  std::int64_t offset() const { return offset_; }
  std::int64_t rank() const { return static_cast<std::int64_t>(sizes_.size()); }
  std::int64_t numel() const { return numel_; }
  /// Elements from the first to one past the last, gaps included; 0 when empty.
  std::int64_t extent() const { return extent_; }

  bool is_contiguous() const;
  /// Whether the elements cover their extent exactly once, in any dimension order.
  bool is_dense() const;
  /// Whether two indices reach the same element.
  bool overlaps_itself() const;

  /// The dense layout at offset 0 that keeps this one's dimension order.
  Layout packed() const;
  /// The same elements in row-major order under other sizes, if strides can express that.
  std::optional<Layout> reshaped(const Dims& sizes) const;
  /// Repeats dimensions of size 1, and adds leading ones, if that gives `sizes`.
  std::optional<Layout> broadcast(const Dims& sizes) const;
  /// The same bytes as elements of another size, if the last dimension allows it.
  std::optional<Layout> reinterpreted(std::int64_t from_itemsize, std::int64_t to_itemsize) const;

  // These take dimensions and positions that are already in range.
  Layout selected(std::int64_t dim, std::int64_t index) const;
  Layout sliced(std::int64_t dim, std::int64_t start, std::int64_t count, std::int64_t step) const;
  Layout permuted(const Dims& order) const;
  Layout unsqueezed(std::int64_t dim) const;
  Layout diagonal(std::int64_t shift, std::int64_t dim1, std::int64_t dim2) const;

  bool operator==(const Layout&) const = default;

 private:
  Dims sizes_;
  Dims strides_;
  std::int64_t offset_ = 0;
  std::int64_t numel_ = 1;
  std::int64_t extent_ = 1;
};

}  // namespace tensorsmith
