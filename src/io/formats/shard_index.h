// The index file of a sharded set, in Hugging Face's layout.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <utility>
#include <vector>

namespace tensorsmith::detail {

/// Each tensor's name and its shard's path from the index's folder, in the index's order.
using WeightMap = std::vector<std::pair<std::string, std::string>>;

/// Refuses an index that names a file outside its folder.
WeightMap parse_shard_index(const std::filesystem::path& index);
/// Also refuses one with a missing shard.
WeightMap read_shard_index(const std::filesystem::path& index);
std::string format_shard_index(const WeightMap& weights, std::uint64_t total_size);

/// The one index, or else the one file of weights, in a folder. safetensors is preferred.
std::filesystem::path find_weights(const std::filesystem::path& folder);

/// For an index and a shard that disagree about a tensor: the index lists it there or not.
[[noreturn]] void throw_shard_mismatch(const std::filesystem::path& index, const std::string& shard,
                                       const std::string& tensor, bool listed);

}  // namespace tensorsmith::detail
