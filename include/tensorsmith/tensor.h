#pragma once

#include <cstdint>
#include <optional>
#include <variant>
#include <vector>

#include "tensorsmith/device.h"
#include "tensorsmith/dtype.h"
#include "tensorsmith/layout.h"
#include "tensorsmith/scalar.h"
#include "tensorsmith/storage.h"

namespace tensorsmith {

/// Python's `start:stop:step`. The step must be positive.
struct Slice {
  std::optional<std::int64_t> start = std::nullopt;
  std::optional<std::int64_t> stop = std::nullopt;
  std::int64_t step = 1;
};
/// Python's `None` in an index.
struct NewAxis {};
/// Python's `...` in an index.
struct Ellipsis {};
using Index = std::variant<std::int64_t, Slice, NewAxis, Ellipsis>;

/// A typed, strided view of a storage. Copying a Tensor shares its data, and `const` protects the
/// view, not the data. Methods mean what PyTorch's of the same name mean.
class Tensor {
 public:
  /// Throws std::out_of_range if the layout reaches outside the storage.
  Tensor(Storage storage, DType dtype, Layout layout);

  const Storage& storage() const { return storage_; }
  DType dtype() const { return dtype_; }
  const Layout& layout() const { return layout_; }
  Device device() const { return storage_.device(); }
  const Dims& shape() const { return layout_.sizes(); }
  const Dims& strides() const { return layout_.strides(); }
  std::int64_t storage_offset() const { return layout_.offset(); }
  std::int64_t dim() const { return layout_.rank(); }
  std::int64_t size(std::int64_t dim) const;
  std::int64_t numel() const { return layout_.numel(); }
  std::int64_t nbytes() const { return numel() * itemsize(dtype_); }
  bool is_contiguous() const { return layout_.is_contiguous(); }

  // Views: the result shares this tensor's storage.
  Tensor index(const std::vector<Index>& indices) const;
  Tensor operator[](std::int64_t position) const { return select(0, position); }
  Tensor select(std::int64_t dim, std::int64_t index) const;
  Tensor slice(std::int64_t dim, const Slice& range) const;
  Tensor narrow(std::int64_t dim, std::int64_t start, std::int64_t length) const;
  Tensor transpose(std::int64_t dim0, std::int64_t dim1) const;
  Tensor permute(const Dims& dims) const;
  Tensor expand(const Dims& sizes) const;
  Tensor squeeze() const;
  Tensor squeeze(const Dims& dims) const;
  Tensor unsqueeze(std::int64_t dim) const;
  Tensor view(const Dims& sizes) const;
  Tensor view(DType dtype) const;
  Tensor diagonal(std::int64_t offset = 0, std::int64_t dim1 = 0, std::int64_t dim2 = 1) const;
  Tensor as_strided(const Dims& sizes, const Dims& strides,
                    std::optional<std::int64_t> storage_offset = std::nullopt) const;
  std::vector<Tensor> split(std::int64_t size, std::int64_t dim = 0) const;
  std::vector<Tensor> split_with_sizes(const Dims& sizes, std::int64_t dim = 0) const;
  std::vector<Tensor> chunk(std::int64_t chunks, std::int64_t dim = 0) const;

  // A view or this tensor where possible, and otherwise a copy.
  Tensor reshape(const Dims& sizes) const;
  Tensor flatten(std::int64_t start_dim = 0, std::int64_t end_dim = -1) const;
  Tensor contiguous() const;
  Tensor to(Device device, DType dtype, bool non_blocking = false) const;
  Tensor to(Device device) const { return to(device, dtype_); }
  Tensor to(DType dtype) const { return to(device(), dtype); }

  Tensor clone() const;

  // Writes: they change this view's elements and no other byte.
  const Tensor& fill_(const Scalar& value) const;
  const Tensor& zero_() const;
  /// Broadcasts and casts from any device. `source` may be changed or dropped on return, also with
  /// `non_blocking`, which only spares the wait for earlier work on this tensor.
  const Tensor& copy_(const Tensor& source, bool non_blocking = false) const;

  // Reads: they wait for the work that produces the values.
  Scalar item() const;
  /// Writes the `nbytes()` bytes of the elements, in row-major order, to host memory.
  void copy_to_host(void* destination) const;

 private:
  Storage storage_;
  DType dtype_;
  Layout layout_;
};

}  // namespace tensorsmith
