#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "tensorsmith/tensor.h"

namespace tensorsmith {

using NamedTensors = std::map<std::string, Tensor>;
using Metadata = std::map<std::string, std::string>;

/// An open safetensors file, or a sharded set given by its index file or folder. Opening reads
/// headers only.
class SafetensorsFile {
 public:
  explicit SafetensorsFile(const std::filesystem::path& path);

  /// Every tensor's name, shape and dtype, as meta tensors.
  NamedTensors describe() const;
  const Metadata& metadata() const;

  Tensor load(const std::string& name, Device device = {}) const;
  /// Reads the named tensors in one parallel pass.
  NamedTensors load_many(const std::vector<std::string>& names, Device device = {}) const;
  NamedTensors load_all(Device device = {}) const;

 private:
  struct Contents;
  std::shared_ptr<const Contents> contents_;
};

struct SaveOptions {
  /// Stored in the header. "format" is "pt" unless it is set here.
  Metadata metadata = {};
  /// Above this many bytes of data, write shards and `<path>.index.json`. 0 never shards.
  std::uint64_t max_shard_size = 0;
  /// Whether the data reaches the disk before it replaces an older file.
  bool durable = true;
};

/// Saves atomically. Tensors may be strided, tied (each name gets a copy) and on any device.
void save_safetensors(const NamedTensors& tensors, const std::filesystem::path& path,
                      const SaveOptions& options = {});

}  // namespace tensorsmith
