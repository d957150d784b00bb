#include <stdexcept>

#include "core/dtypes.h"
#include "core/element.h"
#include "core/memory.h"
#include "core/text.h"
#include "core/transfer.h"
#include "core/traversal.h"
#include "ops/checks.h"
#include "ops/local_copy.h"
#include "tensorsmith/error.h"
#include "tensorsmith/tensor.h"

namespace tensorsmith {

using namespace detail;

namespace {

std::uint64_t byte_offset(const Tensor& tensor) {
  return tensor.storage_offset() * itemsize(tensor.dtype());
}

bool same_element_order(const Tensor& a, const Tensor& b) {
  if (a.shape() != b.shape()) return false;
  for (std::int64_t d = 0; d < a.dim(); ++d) {
    if (a.shape()[d] > 1 && a.strides()[d] != b.strides()[d]) return false;
  }
  return true;
}

// Drops the repeats of an expanded tensor, so that they are not moved.
Tensor without_repeats(Tensor tensor) {
  for (std::int64_t d = 0; d < tensor.dim(); ++d) {
    if (tensor.strides()[d] == 0) tensor = tensor.narrow(d, 0, 1);
  }
  return tensor;
}

void transfer_dense(const Tensor& out, const Tensor& in) {
  transfer(out.storage().memory(), byte_offset(out), in.storage().memory(), byte_offset(in),
           out.nbytes());
}

// Only dense bytes cross between devices: the source is packed on its own, and unpacked and cast on
// the destination's.
void copy_across(const Tensor& out, const Tensor& source, bool non_blocking) {
  Tensor in = without_repeats(source);
  if (!in.layout().is_dense()) in = in.clone();
  const bool would_wait = non_blocking && !out.storage().memory().is_idle();
  if (out.dtype() == in.dtype() && same_element_order(out, in) && !would_wait) {
    transfer_dense(out, in);
    return;
  }
  const Tensor landed =
      allocate_tensor(in.layout().packed(), in.dtype(), out.device(), non_blocking);
  transfer_dense(landed, in);
  copy_locally(out, landed.expand(out.shape()));
}

void check_castable(std::string_view operation, DType from, DType to) {
  if (from == to || (is_numeric(from) && is_numeric(to))) return;
  throw DTypeError(text(operation, ": ", from, " cannot be cast to ", to,
                        "; packed and quantized elements can only be reinterpreted with .view()"));
}

Tensor as_bytes(const Storage& storage) {
  return {storage, DType::UInt8, Layout({storage.nbytes()})};
}

}  // namespace

const Tensor& Tensor::copy_(const Tensor& source, bool non_blocking) const {
  std::optional<Layout> broadcast = source.layout().broadcast(shape());
  if (!broadcast) {
    throw std::invalid_argument(text("copy_: the source's shape ", source.shape(),
                                     " does not broadcast to the destination's ", shape()));
  }
  check_castable("copy_", source.dtype(), dtype_);
  if (numel() == 0 || is_meta(*this)) return *this;
  if (is_meta(source)) {
    throw std::invalid_argument(
        text("copy_: the source is a meta tensor, which has no data to put on ", device(),
             "; load or create it on a real device"));
  }
  check_writable("copy_", *this);
  const Tensor in(source.storage(), source.dtype(), std::move(*broadcast));
  if (in.device() != device()) {
    copy_across(*this, in, non_blocking);
  } else if (!may_share_bytes(*this, in)) {
    copy_locally(*this, in);
  } else if (in.dtype() != dtype_ || address_of(in).offset != address_of(*this).offset ||
             !same_element_order(*this, in)) {
    copy_locally(*this, without_repeats(in).clone().expand(shape()));
  }
  return *this;
}

Tensor Tensor::to(Device device, DType dtype, bool non_blocking) const {
  if (device == this->device() && dtype == dtype_) return *this;
  check_castable("to", dtype_, dtype);
  return allocate_tensor(layout_.packed(), dtype, device, non_blocking).copy_(*this, non_blocking);
}

Tensor Tensor::clone() const {
  return allocate_tensor(layout_.packed(), dtype_, device()).copy_(*this);
}

Tensor Tensor::contiguous() const {
  if (is_contiguous()) return *this;
  return allocate_tensor(Layout(shape()), dtype_, device()).copy_(*this);
}

void Tensor::copy_to_host(void* destination) const {
  const Tensor dense = contiguous();
  if (numel() == 0) return;
  read_to_host(static_cast<std::byte*>(destination), dense.storage().memory(), byte_offset(dense),
               nbytes());
}

Scalar Tensor::item() const {
  if (numel() != 1) {
    throw std::invalid_argument(
        text("item: a tensor of shape ", shape(), " has ", numel(), " elements, not 1"));
  }
  ElementBytes element{};
  copy_to_host(element.data());
  return decode(element.data(), dtype_);
}

Storage Storage::to(Device device, bool non_blocking) const {
  return as_bytes(*this).to(device, DType::UInt8, non_blocking).storage();
}

const Storage& Storage::copy_(const Storage& source, bool non_blocking) const {
  if (source.nbytes() != nbytes()) {
    throw std::invalid_argument(text("copy_: the source has ", source.nbytes(),
                                     " bytes but the destination has ", nbytes()));
  }
  as_bytes(*this).copy_(as_bytes(source), non_blocking);
  return *this;
}

}  // namespace tensorsmith
