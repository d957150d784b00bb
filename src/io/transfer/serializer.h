// The one path by which tensor bytes enter and leave files, for every format and device.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "io/bytes/sink.h"
#include "io/bytes/source.h"
#include "io/transfer/job.h"
#include "tensorsmith/dtype.h"
#include "tensorsmith/storage.h"

namespace tensorsmith::detail {

/// A run of bytes in a source, and where they go.
struct ReadRange {
  struct Cast {
    DType from;
    DType to;
  };

  std::shared_ptr<Source> source;
  std::uint64_t offset = 0;
  std::uint64_t size = 0;  ///< after inflating, before casting
  std::string label;       ///< names the range in errors
  /// Without one, the bytes are only checked.
  std::optional<Storage> storage = std::nullopt;
  std::uint64_t storage_offset = 0;
  std::optional<std::uint32_t> crc = std::nullopt;
  std::optional<std::uint64_t> deflated_size = std::nullopt;
  std::uint32_t swap_width = 1;  ///< reverses each group of this many bytes
  std::optional<Cast> cast = std::nullopt;

  std::uint64_t stored_size() const { return deflated_size.value_or(size); }
  /// Where in the storage byte `position` of the range lands.
  std::uint64_t destination(std::uint64_t position) const {
    return storage_offset +
           (cast ? position / itemsize(cast->from) * itemsize(cast->to) : position);
  }
};

/// Returns with every range in place and verified, or throws. It waits for each GPU at most once.
void read_ranges(std::span<const ReadRange> ranges, const Progress& progress = {});

/// Literal bytes, or a range of a storage.
struct WritePart {
  std::string literal = {};
  /// Where in `literal` the CRC-32 of the part before goes, little-endian.
  std::optional<std::size_t> crc_at = std::nullopt;
  std::optional<Storage> storage = std::nullopt;
  std::uint64_t storage_offset = 0;
  std::uint64_t storage_size = 0;

  std::uint64_t size() const { return storage ? storage_size : literal.size(); }
};

/// Appends the parts to the sink. With `checksum`, returns the CRC-32 of each.
std::vector<std::uint32_t> write_parts(Sink& sink, std::span<const WritePart> parts, bool checksum,
                                       const Progress& progress = {});

}  // namespace tensorsmith::detail
