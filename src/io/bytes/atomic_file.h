#pragma once

#include <filesystem>

#include "io/bytes/descriptor.h"
#include "io/bytes/preallocation.h"
#include "io/bytes/sink.h"

namespace tensorsmith::detail {

/// A new file that replaces `path` on commit, and leaves no trace otherwise. It keeps the old
/// file's permissions and follows symlinks. A pipe or a device is written in place.
class AtomicFile final : public Sink {
 public:
  AtomicFile(const std::filesystem::path& path, bool durable);
  ~AtomicFile() override { discard(); }
  AtomicFile(const AtomicFile&) = delete;
  AtomicFile& operator=(const AtomicFile&) = delete;

  void write(std::uint64_t offset, std::span<const std::byte> bytes) override;
  bool is_concurrent() const override { return !in_place_; }
  std::uint64_t extend(std::uint64_t size) override;

  void commit();
  void discard() noexcept;

 private:
  void create();
  void give_name();

  std::filesystem::path path_;       // as the caller spelled it
  std::filesystem::path target_;     // with symlinks followed
  std::filesystem::path temporary_;  // empty while the file has no name
  bool durable_;
  bool in_place_ = false;
  Descriptor file_;
  Preallocation preallocation_;
};

/// A name beside `target` that no other save is using.
std::filesystem::path temporary_name(const std::filesystem::path& target);
/// Makes the folder's renames survive a power cut, where its file system can.
void flush_folder_of(const std::filesystem::path& file);

}  // namespace tensorsmith::detail
