#pragma once

#include <cstdint>
#include <iosfwd>
#include <string>
#include <string_view>

namespace tensorsmith {

/// `Meta` tensors have a shape and a dtype but no data.
enum class DeviceType : std::uint8_t { CPU, CUDA, MPS, Meta };

/// Names a device. Naming one that is absent is fine; using it throws DeviceUnavailableError.
class Device {
 public:
  Device(DeviceType type = DeviceType::CPU, int index = 0);
  /// Parses "cpu", "mps", "cuda:1", "meta", or "auto" for the best real device present.
  Device(std::string_view text);
  Device(const char* text) : Device(std::string_view(text)) {}
  Device(const std::string& text) : Device(std::string_view(text)) {}

  DeviceType type() const { return type_; }
  int index() const { return index_; }
  /// "cpu", "meta", "mps:0" or "cuda:1".
  std::string str() const;

  bool operator==(const Device&) const = default;

 private:
  DeviceType type_;
  int index_;
};

std::string_view name(DeviceType type);
std::ostream& operator<<(std::ostream& out, Device device);

/// How many devices of a type this process can use.
int device_count(DeviceType type);
/// The hardware's own name.
std::string device_name(Device device);
/// True for mps in a build against the Metal simulator.
bool is_simulated(DeviceType type);
/// Waits for all streams of the device, and throws Error if any of their work failed.
void synchronize(Device device);

/// How often each way of doing work was chosen on one device since the process began.
struct Counters {
  std::uint64_t byte_fills = 0;     ///< fillBuffer or memset
  std::uint64_t kernel_fills = 0;   ///< the fill kernel
  std::uint64_t byte_copies = 0;    ///< a blit or memcpy within the device
  std::uint64_t kernel_copies = 0;  ///< a strided, transposing or casting kernel
  std::uint64_t submissions = 0;    ///< batches handed to the GPU (command buffers on mps)
  std::uint64_t host_waits = 0;     ///< times that a thread waited for the GPU
};
Counters counters(Device device);

}  // namespace tensorsmith
