#include "io/bytes/source.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/uio.h>

#include <algorithm>
#include <cstring>
#include <vector>

#include "core/memory.h"
#include "core/text.h"
#include "tensorsmith/error.h"

namespace tensorsmith::detail {
namespace {

constexpr std::size_t kMostVectors = 1024;  // IOV_MAX on Linux and macOS

Descriptor open_for_reading(const std::filesystem::path& path) {
  // O_NONBLOCK keeps a pipe with no writer from hanging here; regular files ignore it.
  Descriptor file(
      uninterrupted([&] { return ::open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK); }));
  if (!file.is_open()) throw_errno("cannot open", path);
#ifdef POSIX_FADV_SEQUENTIAL
  posix_fadvise(file.get(), 0, 0, POSIX_FADV_SEQUENTIAL);
#endif
  return file;
}

std::uint64_t size_of(const Descriptor& file, const std::string& name) {
  struct stat status{};
  if (fstat(file.get(), &status) != 0) throw_errno("cannot examine", name);
  if (!S_ISREG(status.st_mode)) {
    throw CheckpointError(text(name, " is not a regular file; give the path of a checkpoint"));
  }
  return status.st_size;
}

}  // namespace

std::string Source::read_text(std::uint64_t offset, std::uint64_t size) {
  check_range(offset, size, "a header");
  std::string result(size, '\0');
  read(offset, std::as_writable_bytes(std::span(result)));
  return result;
}

void Source::check_range(std::uint64_t offset, std::uint64_t size, const std::string& label) const {
  if (offset <= size_ && size <= size_ - offset) return;
  throw CheckpointError(text(name_, " is cut short: ", label, " needs ", size, " bytes at offset ",
                             offset, ", but the file has only ", size_,
                             "; download or copy it again"));
}

void Source::throw_ended_at(std::uint64_t offset) const {
  throw CheckpointError(text(name_, " ended at byte ", offset, " of ", size_,
                             " while it was being read; load it once nothing is writing to it"));
}

std::shared_ptr<FileSource> FileSource::open(const std::filesystem::path& path, bool keep_open) {
  return std::make_shared<FileSource>(open_for_reading(path), path.string(), keep_open);
}

std::shared_ptr<FileSource> FileSource::duplicate(int descriptor, const std::string& name) {
  Descriptor file(fcntl(descriptor, F_DUPFD_CLOEXEC, 0));
  if (!file.is_open()) throw_errno("cannot open", name);
  return std::make_shared<FileSource>(std::move(file), name, true);
}

FileSource::FileSource(Descriptor file, const std::string& name, bool keep_open)
    : Source(name, size_of(file, name)) {
  if (keep_open) file_ = std::move(file);
}

void FileSource::scatter(std::uint64_t offset, std::span<const Bytes> parts) {
  const Descriptor reopened = file_.is_open() ? Descriptor() : open_for_reading(name());
  const int file = file_.is_open() ? file_.get() : reopened.get();
  std::vector<iovec> vectors;
  std::size_t filled = 0;  // of parts.front()
  for (;;) {
    for (; !parts.empty() && filled >= parts.front().size(); parts = parts.subspan(1)) {
      filled -= parts.front().size();
    }
    if (parts.empty()) return;
    vectors.clear();
    std::size_t room = kLargestTransfer;
    for (std::size_t i = 0; i < std::min(parts.size(), kMostVectors) && room > 0; ++i) {
      const Bytes rest = parts[i].subspan(i == 0 ? filled : 0);
      vectors.push_back({rest.data(), std::min(rest.size(), room)});
      room -= vectors.back().iov_len;
    }
    const ssize_t got = uninterrupted([&] {
      return preadv(file, vectors.data(), static_cast<int>(vectors.size()),
                    static_cast<off_t>(offset));
    });
    if (got < 0) throw_errno("cannot read", name());
    if (got == 0) throw_ended_at(offset);
    offset += got;
    filled += got;
  }
}

std::optional<Storage> FileSource::map(std::uint64_t offset, std::uint64_t size) {
  if (!file_.is_open() || size == 0) return std::nullopt;
  check_range(offset, size, "a mapped storage");
  std::shared_ptr<void> mapping = mapping_.lock();
  if (!mapping) {
    const std::uint64_t length = this->size();
    void* base =
        mmap(nullptr, length, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_NORESERVE, file_.get(), 0);
    if (base == MAP_FAILED) return std::nullopt;
    mapping = {base, [length](void* mapped) { munmap(mapped, length); }};
    mapping_ = mapping;
  }
  std::byte* first = static_cast<std::byte*>(mapping.get()) + offset;
  return Storage(std::make_shared<Memory>(Buffer{flat_address(first), first, size}, Device(),
                                          std::move(mapping)));
}

void MemorySource::scatter(std::uint64_t offset, std::span<const Bytes> parts) {
  for (const Bytes part : parts) {
    if (offset < start_ || offset > size() || part.size() > size() - offset) throw_ended_at(size());
    if (!part.empty()) std::memcpy(part.data(), &bytes_[offset - start_], part.size());
    offset += part.size();
  }
}

}  // namespace tensorsmith::detail
