#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace tensorsmith::detail {

enum class Container : std::uint8_t { Zip, Pickles, Tar, Safetensors, ShardIndex };

/// How much of a file `recognise` wants to see.
inline constexpr std::uint64_t kRecognitionBytes = 512;

/// Tells a container by its first bytes. For anything else, throws a CheckpointError that says
/// what the file looks like and what to do.
Container recognise(std::string_view head, const std::string& name);

}  // namespace tensorsmith::detail
