#include "io/bytes/folder.h"

#include "io/bytes/file_source.h"

namespace tensorsmith::detail {
namespace {

namespace fs = std::filesystem;

class LocalFolder final : public Folder {
 public:
  explicit LocalFolder(fs::path path) : path_(std::move(path)) {}

  std::string name() const override { return path_.empty() ? "." : path_.string(); }

  std::set<std::string> list() const override {
    std::set<std::string> names;
    if (!fs::is_directory(name())) return names;
    for (const fs::directory_entry& entry : fs::directory_iterator(name())) {
      names.insert(entry.path().filename().string());
    }
    return names;
  }

  bool has_file(const std::string& path) const override {
    std::error_code ignored;
    return path.find('\0') == std::string::npos && fs::is_regular_file(path_ / path, ignored);
  }

  bool has_other(const std::string& path) const override {
    const fs::file_status status = fs::symlink_status(path_ / path);
    return fs::exists(status) && !fs::is_regular_file(status);
  }

  std::shared_ptr<Source> open(const std::string& path) const override {
    try {
      return has_file(path) ? FileSource::open_sparingly(path_ / path) : nullptr;
    } catch (const fs::filesystem_error& failure) {
      if (failure.code() == std::errc::no_such_file_or_directory) return nullptr;
      throw;
    }
  }

  std::unique_ptr<Folder> subfolder(const std::string& path) const override {
    return local_folder(path_ / path);
  }

  bool still_has(const std::string& path, const Source& opened) const override {
    return static_cast<const FileSource&>(opened).is_at(path_ / path);
  }

 private:
  fs::path path_;
};

}  // namespace

std::unique_ptr<Folder> local_folder(fs::path path) {
  return std::make_unique<LocalFolder>(std::move(path));
}

}  // namespace tensorsmith::detail
