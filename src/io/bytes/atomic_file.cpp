#include "io/bytes/atomic_file.h"

#include <fcntl.h>
#include <sys/stat.h>

#include <algorithm>
#include <cstdio>
#include <random>

#include "core/text.h"

namespace tensorsmith::detail {
namespace {

namespace fs = std::filesystem;

constexpr mode_t kNewFileMode = 0666;  // less the umask

// Unlike fs::canonical, this also follows a link to a file that does not exist yet.
fs::path follow_links(fs::path path) {
  for (int hops = 0; fs::is_symlink(path); ++hops) {
    if (hops == 40) {
      errno = ELOOP;
      throw_errno("cannot save to", path);
    }
    path = path.parent_path() / fs::read_symlink(path);
  }
  return path;
}

fs::path folder_of(const fs::path& file) {
  return file.has_parent_path() ? file.parent_path() : ".";
}

Descriptor open_file(const fs::path& path, int flags) {
  return Descriptor(
      uninterrupted([&] { return open(path.c_str(), flags | O_CLOEXEC, kNewFileMode); }));
}

std::string link_to(const Descriptor& file) { return text("/proc/self/fd/", file.get()); }

int flush(const Descriptor& file) {
#ifdef F_FULLFSYNC
  // On macOS, fsync leaves the data in the drive's cache.
  if (fcntl(file.get(), F_FULLFSYNC) == 0) return 0;
#endif
  return uninterrupted([&] { return fsync(file.get()); });
}

}  // namespace

fs::path temporary_name(const fs::path& target) {
  std::random_device random;
  return target.parent_path() / text(".tensorsmith-", std::hex, random(), random(), ".tmp");
}

void flush_folder_of(const fs::path& file) {
  const Descriptor folder = open_file(folder_of(file), O_RDONLY | O_DIRECTORY);
  if (folder.is_open()) flush(folder);
}

AtomicFile::AtomicFile(const fs::path& path, bool durable) : path_(path), durable_(durable) {
  struct stat old{};
  const bool exists = stat(path.c_str(), &old) == 0;
  if (exists && !S_ISREG(old.st_mode)) {
    in_place_ = true;
    file_ = open_file(path, O_WRONLY);
    if (!file_.is_open()) throw_errno("cannot save to", path);
    return;
  }
  // A rename would replace a read-only file.
  if (exists && access(path.c_str(), W_OK) != 0) throw_errno("cannot save to", path);
  target_ = fs::absolute(follow_links(path));
  create();
  if (!exists) return;
  // Only root may give a file away, so the group alone is the second choice.
  if (fchown(file_.get(), old.st_uid, old.st_gid) != 0) {
    [[maybe_unused]] const int ignored = fchown(file_.get(), static_cast<uid_t>(-1), old.st_gid);
  }
  fchmod(file_.get(), old.st_mode & 0777);
}

void AtomicFile::create() {
#ifdef O_TMPFILE
  // A file with no name vanishes even if the process is killed.
  file_ = open_file(folder_of(target_), O_TMPFILE | O_RDWR);
  if (file_.is_open() && access(link_to(file_).c_str(), F_OK) == 0) return;
#endif
  const fs::path name = temporary_name(target_);
  file_ = open_file(name, O_CREAT | O_EXCL | O_RDWR);
  if (!file_.is_open()) throw_errno("cannot save to", path_);
  temporary_ = name;
}

void AtomicFile::give_name() {
  const fs::path name = temporary_name(target_);
  if (linkat(AT_FDCWD, link_to(file_).c_str(), AT_FDCWD, name.c_str(), AT_SYMLINK_FOLLOW) != 0) {
    throw_errno("cannot save to", path_);
  }
  temporary_ = name;
}

std::uint64_t AtomicFile::extend(std::uint64_t size) {
  const std::uint64_t offset = Sink::extend(size);
  if (!in_place_ && !preallocation_.extend(file_, offset, size)) {
    throw_errno("cannot save to", path_);
  }
  return offset;
}

void AtomicFile::write(std::uint64_t offset, std::span<const std::byte> bytes) {
  preallocation_.look_ahead(file_, offset, bytes.size());
  while (!bytes.empty()) {
    const std::size_t size = std::min(bytes.size(), kLargestTransfer);
    const ssize_t written = uninterrupted([&] {
      return in_place_ ? ::write(file_.get(), bytes.data(), size)
                       : pwrite(file_.get(), bytes.data(), size, static_cast<off_t>(offset));
    });
    if (written < 0) throw_errno("cannot save to", path_);
    bytes = bytes.subspan(written);
    offset += written;
  }
}

void AtomicFile::commit() {
  if (!in_place_) {
    if (durable_ && flush(file_) != 0) throw_errno("cannot save to", path_);
    if (temporary_.empty()) give_name();
  }
  // Network file systems report a failed write only now.
  if (close(file_.release()) != 0 && errno != EINTR) throw_errno("cannot save to", path_);
  if (in_place_) return;
  if (std::rename(temporary_.c_str(), target_.c_str()) != 0) throw_errno("cannot save to", path_);
  temporary_.clear();
  if (durable_) flush_folder_of(target_);
}

void AtomicFile::discard() noexcept {
  file_ = Descriptor();
  if (!temporary_.empty()) unlink(temporary_.c_str());
  temporary_.clear();
}

}  // namespace tensorsmith::detail
