#include "io/transfer/region.h"

#include <algorithm>

#include "core/checked.h"

namespace tensorsmith::detail {
namespace {

/// The positions that a region takes along one dimension of a tensor.
struct Stretch {
  std::int64_t start = 0;
  std::int64_t step = 1;
  std::int64_t count = 1;
  std::optional<std::int64_t> result_dim = std::nullopt;  ///< none if there is one position

  /// How many positions lie below `position`.
  std::int64_t below(std::int64_t position) const {
    if (position <= start) return 0;
    return std::min(count, static_cast<std::int64_t>(ceil_div(position - start, step)));
  }
};

// Indexes a layout whose offsets are the positions along `dim`.
Stretch stretch_along(std::size_t dim, const Dims& shape, const std::vector<Index>& region) {
  Dims strides(shape.size());
  strides[dim] = 1;
  const Layout positions = indexed({shape, strides, 0}, region);
  for (std::int64_t d = 0; d < positions.rank(); ++d) {
    if (positions.sizes()[d] > 1 && positions.strides()[d] != 0) {
      return {positions.offset(), positions.strides()[d], positions.sizes()[d], d};
    }
  }
  return {positions.offset()};
}

std::optional<Overlap> overlap_of(const Chunk& chunk, const std::vector<Stretch>& stretches,
                                  Tensor destination) {
  Layout source = chunk.layout;
  for (std::int64_t d = 0; d < source.rank(); ++d) {
    const Stretch& stretch = stretches[d];
    const std::int64_t first = stretch.below(chunk.origin[d]);
    const std::int64_t count = stretch.below(chunk.origin[d] + chunk.layout.sizes()[d]) - first;
    if (count == 0) return std::nullopt;
    source = source.sliced(d, stretch.start + first * stretch.step - chunk.origin[d], count,
                           stretch.step);
    if (stretch.result_dim) destination = destination.narrow(*stretch.result_dim, first, count);
  }
  // The two differ only in dimensions of size 1.
  return Overlap{chunk.stored, *source.reshaped(destination.shape()), destination};
}

}  // namespace

Layout indexed(const Layout& layout, const std::vector<Index>& region) {
  if (region.empty()) return layout;
  const Storage nowhere(layout.offset() + layout.extent(), DeviceType::Meta);
  return Tensor(nowhere, DType::UInt8, layout).index(region).layout();
}

std::vector<Overlap> overlaps(const StoredTensor& tensor, const std::vector<Index>& region,
                              const Tensor& destination) {
  if (destination.numel() == 0) return {};
  if (tensor.is_one_chunk()) {
    return {{tensor.stored(), indexed(tensor.chunks.front().layout, region), destination}};
  }
  std::vector<Stretch> stretches(tensor.shape.size());
  for (std::size_t d = 0; d < stretches.size(); ++d) {
    stretches[d] = stretch_along(d, tensor.shape, region);
  }
  std::vector<Overlap> found;
  for (const Chunk& chunk : tensor.chunks) {
    if (auto overlap = overlap_of(chunk, stretches, destination))
      found.push_back(*std::move(overlap));
  }
  return found;
}

Layout without_repeats(Layout layout) {
  for (std::int64_t d = 0; d < layout.rank(); ++d) {
    if (layout.strides()[d] == 0 && layout.sizes()[d] > 1) layout = layout.sliced(d, 0, 1, 1);
  }
  return layout;
}

}  // namespace tensorsmith::detail
