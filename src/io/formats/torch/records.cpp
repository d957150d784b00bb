#include "io/formats/torch/records.h"

#include <algorithm>
#include <array>
#include <sstream>

#include "io/formats/torch/record_reader.h"

namespace tensorsmith::detail {
namespace {

constexpr int kDeepestRoot = 3;
// A record of ours, which PyTorch ignores: the keys of storages that were NumPy arrays.
constexpr const char* kArrayKeysRecord = ".tensorsmith/ndarrays";

Parsed read_records(const RecordReader& records, std::string format) {
  StorageTable table = records.storages_in("data/");
  const Node root = records.unpickle("data.pkl", [&](const Node& id) { return table.resolve(id); });
  std::istringstream keys(records.content(kArrayKeysRecord));
  for (std::string key; keys >> key;) {
    if (!table.by_key.contains(key)) damaged("it marks a storage that it lacks as an array");
    table.by_key[key]->is_array = true;
  }
  if (!records.has("constants.pkl")) return {std::move(format), root};
  StorageTable more = records.storages_in("constants/");
  records.add_constants(
      root, records.unpickle("constants.pkl", [&](const Node& id) { return more.resolve(id); }));
  return {"torchscript", root};
}

std::unique_ptr<Folder> root_in(const Folder& top) {
  std::unique_ptr<Folder> folder = top.subfolder("");
  for (int depth = 0; depth < kDeepestRoot; ++depth) {
    if (folder->has_file("data.pkl")) return folder;
    std::set<std::string> inside = folder->list();
    std::erase_if(inside, [](const std::string& name) {
      return name.starts_with('.') || name.starts_with("__MACOSX");
    });
    if (inside.size() != 1) break;
    folder = folder->subfolder(*inside.begin());
  }
  return nullptr;
}

// One spelling for each file, and none that leaves the folder.
bool is_plain_path(const std::string& name) {
  const std::string enclosed = '/' + name + '/';
  return std::ranges::none_of(std::array{"//", "/./", "/../"}, [&](const char* step) {
    return enclosed.find(step) != std::string::npos;
  });
}

}  // namespace

Parsed read_zipped_records(const ZipDirectory& directory, const std::string& root,
                           Catalog& catalog) {
  const RecordReader records(records_in(directory, root, catalog), catalog);
  catalog.is_standard_zip = records.is_standard() && std::ranges::count(root, '/') == 1 &&
                            std::ranges::all_of(directory.members(), [&](const ZipMember& member) {
                              return member.name.starts_with(root);
                            });
  return read_records(records, "zip");
}

bool is_unzipped(const Folder& folder) { return root_in(folder) != nullptr; }

Parsed read_unzipped(const Folder& folder, Catalog& catalog) {
  const std::unique_ptr<Folder> root = root_in(folder);
  const auto find = [&](const std::string& name) -> std::optional<Extent> {
    std::shared_ptr<Source> source = root && is_plain_path(name) ? root->open(name) : nullptr;
    if (!source) return std::nullopt;
    const std::uint64_t size = source->size();
    return Extent{&catalog.keep(std::move(source)), 0, size, "record " + shown(name)};
  };
  return read_records(RecordReader(find, catalog), "unzipped");
}

}  // namespace tensorsmith::detail
