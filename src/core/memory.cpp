#include "core/memory.h"

#include <map>
#include <stdexcept>

#include "core/text.h"

namespace tensorsmith::detail {

Memory::Memory(std::int64_t nbytes, Device device, bool idle, Upcoming upcoming)
    : device_(device),
      runtime_(device.type() == DeviceType::Meta ? nullptr : &Runtime::of(device)) {
  if (nbytes < 0) throw std::invalid_argument(text("a storage cannot have ", nbytes, " bytes"));
  bytes_.size = nbytes;
  if (nbytes == 0 || is_meta()) return;
  block_ = runtime_->allocator.allocate(nbytes, idle, upcoming);
  owns_block_ = true;
  const Buffer& buffer = block_.segment->buffer;
  bytes_.address = buffer.address + block_.offset;
  if (buffer.host != nullptr) bytes_.host = buffer.host + block_.offset;
}

Memory::Memory(const Buffer& foreign, Device device, std::shared_ptr<void> owner)
    : device_(device),
      runtime_(&Runtime::of(device)),
      bytes_(foreign),
      owner_(std::move(owner)),
      shared_(true) {}

Memory::~Memory() {
  if (is_meta() || runtime_->is_inherited()) return;
  if (owns_block_) {
    runtime_->allocator.free(std::move(block_), shared_);
  } else if (runtime_->traits.asynchronous) {
    runtime_->scheduler.wait_until_idle(block_.uses);
  }
}

Runtime& Memory::runtime() const {
  if (is_meta()) {
    throw std::invalid_argument(
        "a meta tensor has no data; load or create the tensor on a real device");
  }
  runtime_->check_not_inherited();
  return *runtime_;
}

Access Memory::access(Mode mode) {
  if (mode != Mode::Read) version_.fetch_add(1, std::memory_order_relaxed);
  return {&block_.uses, mode};
}

bool Memory::is_idle() {
  return !runtime().traits.asynchronous || (!shared_ && runtime_->scheduler.is_idle(block_.uses));
}

Mode write_mode(const Tensor& tensor) {
  const bool whole =
      tensor.layout().extent() * itemsize(tensor.dtype()) == tensor.storage().nbytes();
  return whole && tensor.layout().is_dense() ? Mode::Replace : Mode::Write;
}

void wait_for_host(std::span<const HostAccess> accesses) {
  struct Pending {
    std::vector<Access> all;
    std::vector<Access> touches;
  };
  std::map<Runtime*, Pending> by_device;
  for (const auto& [memory, mode] : accesses) {
    Runtime& runtime = memory->runtime();
    const Access access = memory->access(mode);
    if (!runtime.traits.asynchronous) continue;
    Pending& pending = by_device[&runtime];
    pending.all.push_back(access);
    if (memory->is_shared()) {
      pending.touches.push_back({access.uses, mode == Mode::Read ? Mode::Write : mode});
    }
  }
  for (const auto& [runtime, pending] : by_device) {
    // Another library's work is visible only as a position in the current stream.
    if (!pending.touches.empty()) runtime->enqueue(pending.touches, [](Queue&) {});
    runtime->scheduler.wait_for_host(pending.all);
  }
}

void wait_for_host(Memory& memory, Mode mode) {
  const HostAccess access{&memory, mode};
  wait_for_host({&access, 1});
}

}  // namespace tensorsmith::detail
