#pragma once

#include <cstdint>
#include <string>
#include <utility>
#include <vector>

#include "io/bytes/source.h"
#include "tensorsmith/safetensors.h"

namespace tensorsmith::detail {

/// The format's own limit, in bytes.
inline constexpr std::uint64_t kLargestHeader = 100'000'000;

struct SafetensorsEntry {
  std::string name;
  DType dtype = DType::UInt8;
  Dims shape;
  std::uint64_t offset = 0;  ///< in the source
  std::uint64_t size = 0;
};

struct SafetensorsHeader {
  std::vector<SafetensorsEntry> entries;  ///< in file order
  Metadata metadata;
};

/// Reads the header of the file that begins at `start`, and checks that its tensors tile the rest.
SafetensorsHeader read_safetensors_header(Source& source, std::uint64_t start = 0);

using TensorList = std::vector<std::pair<std::string, Tensor>>;
/// All that precedes the data of these tensors, in this order. Throws if one cannot be stored.
std::string format_safetensors_header(const TensorList& tensors, Metadata metadata);

}  // namespace tensorsmith::detail
