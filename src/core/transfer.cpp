#include "core/transfer.h"

#include <algorithm>
#include <cstring>

#include "core/checked.h"
#include "core/parallel.h"

namespace tensorsmith::detail {
namespace {

// Each lane pins memory, so a large copy is cut into no more parts than pay for that.
std::uint64_t lane_share(std::uint64_t size) {
  return round_up(std::max(size / 8, 4 * Lane::kSlotSize), Lane::kSlotSize);
}

void copy_on_host(std::byte* out, const std::byte* in, std::uint64_t size) {
  parallel_for(size, kMiB, [&](std::uint64_t begin, std::uint64_t end) {
    std::memcpy(out + begin, in + begin, end - begin);
  });
}

}  // namespace

void write_from_host(Memory& out, std::uint64_t offset, const std::byte* in, std::uint64_t size) {
  wait_for_host(out, size == out.size() ? Mode::Replace : Mode::Write);
  if (out.host() != nullptr) {
    copy_on_host(out.host() + offset, in, size);
    return;
  }
  parallel_for(size, lane_share(size), [&](std::uint64_t begin, std::uint64_t end) {
    const std::unique_ptr<Lane> lane = out.runtime().backend->make_lane();
    for (std::uint64_t at = begin; at < end; at += Lane::kSlotSize) {
      const auto slot = lane->next_slot().first(std::min(Lane::kSlotSize, end - at));
      std::memcpy(slot.data(), in + at, slot.size());
      lane->upload(out.address() + offset + at, slot);
    }
    lane->drain();
  });
}

void read_to_host(std::byte* out, Memory& in, std::uint64_t offset, std::uint64_t size) {
  wait_for_host(in, Mode::Read);
  if (in.host() != nullptr) {
    copy_on_host(out, in.host() + offset, size);
    return;
  }
  parallel_for(size, lane_share(size), [&](std::uint64_t begin, std::uint64_t end) {
    const std::unique_ptr<Lane> lane = in.runtime().backend->make_lane();
    for (std::uint64_t at = begin; at < end; at += Lane::kSlotSize) {
      const auto slot = lane->next_slot().first(std::min(Lane::kSlotSize, end - at));
      lane->download(slot, in.address() + offset + at);
      lane->drain();
      std::memcpy(out + at, slot.data(), slot.size());
    }
  });
}

void transfer(Memory& out, std::uint64_t out_offset, Memory& in, std::uint64_t in_offset,
              std::uint64_t size) {
  if (in.host() != nullptr) {
    wait_for_host(in, Mode::Read);
    write_from_host(out, out_offset, in.host() + in_offset, size);
  } else if (out.host() != nullptr) {
    wait_for_host(out, size == out.size() ? Mode::Replace : Mode::Write);
    read_to_host(out.host() + out_offset, in, in_offset, size);
  } else {
    Memory staged(static_cast<std::int64_t>(size), DeviceType::CPU);
    read_to_host(staged.host(), in, in_offset, size);
    write_from_host(out, out_offset, staged.host(), size);
  }
}

}  // namespace tensorsmith::detail
