#include "tensorsmith/device.h"

#include <array>
#include <charconv>
#include <stdexcept>

#include "core/text.h"

namespace tensorsmith {
namespace {

constexpr std::array<std::string_view, 4> kNames = {"cpu", "cuda", "mps", "meta"};

Device best_device() {
  for (const DeviceType type : {DeviceType::CUDA, DeviceType::MPS}) {
    if (!is_simulated(type) && device_count(type) > 0) return type;
  }
  return DeviceType::CPU;
}

Device parse(std::string_view text) {
  if (text == "auto") return best_device();
  const std::size_t colon = text.find(':');
  int index = 0;
  bool valid = true;
  if (colon != std::string_view::npos) {
    const char* end = text.data() + text.size();
    const auto result = std::from_chars(text.data() + colon + 1, end, index);
    valid = result.ec == std::errc() && result.ptr == end;
  }
  for (std::size_t type = 0; valid && type < kNames.size(); ++type) {
    if (text.substr(0, colon) == kNames[type]) return {static_cast<DeviceType>(type), index};
  }
  throw std::invalid_argument(detail::text(
      "'", text, "' is not a device; use cpu, mps, cuda, meta or auto, or an index as in cuda:1"));
}

}  // namespace

Device::Device(DeviceType type, int index) : type_(type), index_(index) {
  if (index < 0) {
    throw std::invalid_argument(detail::text("the device index ", index, " is negative"));
  }
  if (type == DeviceType::CPU || type == DeviceType::Meta) index_ = 0;
}

Device::Device(std::string_view text) : Device(parse(text)) {}

std::string Device::str() const {
  const std::string type(name(type_));
  const bool indexed = type_ == DeviceType::CUDA || type_ == DeviceType::MPS;
  return indexed ? type + ':' + std::to_string(index_) : type;
}

std::string_view name(DeviceType type) { return kNames.at(static_cast<int>(type)); }

std::ostream& operator<<(std::ostream& out, Device device) { return out << device.str(); }

}  // namespace tensorsmith
