#include "tensorsmith/native.h"

#include "core/memory.h"
#include "core/text.h"
#include "core/traversal.h"
#include "tensorsmith/error.h"

namespace tensorsmith {

using namespace detail;

namespace {

Address hand_over(std::string_view operation, const Tensor& tensor, DeviceType type) {
  if (tensor.device().type() != type) {
    throw DeviceMismatchError(text(operation, ": the tensor is on ", tensor.device(),
                                   "; move it with .to(\"", name(type), "\")"));
  }
  Memory& memory = tensor.storage().memory();
  wait_for_host(memory, Mode::Write);
  memory.share();
  return address_of(tensor);
}

}  // namespace

MetalBuffer metal_buffer(const Tensor& tensor) {
  const Address address = hand_over("metal_buffer", tensor, DeviceType::MPS);
  return {address.buffer, address.offset};
}

void* cuda_pointer(const Tensor& tensor) {
  return flat_pointer(hand_over("cuda_pointer", tensor, DeviceType::CUDA).offset);
}

void* cpu_pointer(const Tensor& tensor) {
  return flat_pointer(hand_over("cpu_pointer", tensor, DeviceType::CPU).offset);
}

}  // namespace tensorsmith
