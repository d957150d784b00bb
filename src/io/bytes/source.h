// Where a checkpoint's bytes come from.
#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <span>
#include <string>

#include "io/bytes/descriptor.h"
#include "tensorsmith/storage.h"

namespace tensorsmith::detail {

using Bytes = std::span<std::byte>;

class Source {
 public:
  virtual ~Source() = default;
  Source(const Source&) = delete;
  Source& operator=(const Source&) = delete;

  const std::string& name() const { return name_; }
  std::uint64_t size() const { return size_; }

  /// Fills `parts` with consecutive bytes, or throws.
  virtual void scatter(std::uint64_t offset, std::span<const Bytes> parts) = 0;
  void read(std::uint64_t offset, Bytes out) { scatter(offset, {&out, 1}); }
  std::string read_text(std::uint64_t offset, std::uint64_t size);
  /// Whether several threads may read at once. If not, reads are few, large and on the caller's.
  virtual bool is_concurrent() const { return true; }
  /// A cpu storage that maps a range privately, if this source can be mapped.
  virtual std::optional<Storage> map(std::uint64_t /*offset*/, std::uint64_t /*size*/) {
    return std::nullopt;
  }

  /// Throws CheckpointError, naming `label`, unless the range lies within the source.
  void check_range(std::uint64_t offset, std::uint64_t size, const std::string& label) const;

 protected:
  Source(std::string name, std::uint64_t size) : name_(std::move(name)), size_(size) {}
  [[noreturn]] void throw_ended_at(std::uint64_t offset) const;

 private:
  std::string name_;
  std::uint64_t size_;
};

class FileSource final : public Source {
 public:
  /// Without `keep_open`, each read opens the file anew: a folder can hold more files than a
  /// process may have open.
  static std::shared_ptr<FileSource> open(const std::filesystem::path& path, bool keep_open = true);
  /// Reads through a copy of `descriptor`.
  static std::shared_ptr<FileSource> duplicate(int descriptor, const std::string& name);

  FileSource(Descriptor file, const std::string& name, bool keep_open);
  void scatter(std::uint64_t offset, std::span<const Bytes> parts) override;
  std::optional<Storage> map(std::uint64_t offset, std::uint64_t size) override;

 private:
  Descriptor file_;
  std::weak_ptr<void> mapping_;
};

/// Bytes `start` onwards of a source, in memory that outlives this object.
class MemorySource : public Source {
 public:
  MemorySource(std::span<const std::byte> bytes, std::string name, std::uint64_t start = 0)
      : Source(std::move(name), start + bytes.size()), bytes_(bytes), start_(start) {}
  void scatter(std::uint64_t offset, std::span<const Bytes> parts) override;

 private:
  std::span<const std::byte> bytes_;
  std::uint64_t start_;
};

}  // namespace tensorsmith::detail
