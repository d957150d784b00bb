#include "tensorsmith/tensor.h"

#include <stdexcept>

#include "core/checked.h"
#include "core/memory.h"
#include "core/text.h"

namespace tensorsmith {

Storage::Storage(std::int64_t nbytes, Device device)
    : memory_(std::make_shared<detail::Memory>(nbytes, device)) {}

std::int64_t Storage::nbytes() const { return static_cast<std::int64_t>(memory_->size()); }

Device Storage::device() const { return memory_->device(); }

Tensor::Tensor(Storage storage, DType dtype, Layout layout)
    : storage_(std::move(storage)), dtype_(dtype), layout_(std::move(layout)) {
  const std::int64_t width = itemsize(dtype_);
  detail::checked_mul(layout_.numel(), width);
  const std::int64_t end = detail::checked_mul(layout_.offset() + layout_.extent(), width);
  if (layout_.numel() > 0 && end > storage_.nbytes()) {
    throw std::out_of_range(detail::text("a ", dtype_, " view of shape ", shape(), ", strides ",
                                         strides(), " and offset ", storage_offset(), " needs ",
                                         end, " bytes, but its storage has ", storage_.nbytes()));
  }
  // A GPU would silently move a misaligned access to another address.
  const std::uint64_t address = storage_.memory().address().offset;
  if (layout_.numel() > 0 && address % width != 0) {
    throw std::invalid_argument(detail::text("memory at an address that is ", address % width,
                                             " past a multiple of ", width, " cannot hold ", dtype_,
                                             "; copy it first"));
  }
}

}  // namespace tensorsmith
