#include "io/formats/torch/records.h"

#include <algorithm>
#include <array>
#include <sstream>

#include "io/formats/torch/pickle_machine.h"
#include "io/formats/torch/storages.h"
#include "io/formats/zip_directory.h"

namespace tensorsmith::detail {
namespace {

constexpr std::int64_t kNewestVersion = 10;
constexpr double kFreePickleBytes = kMiB;
constexpr double kFreeArrayBytes = 32 * kMiB;
// An array's bytes are decoded, listed and copied.
constexpr double kItemsPerArrayByte = 4;
constexpr double kFreeInflatedBytes = 256 * kMiB;
constexpr int kDeepestRoot = 3;
// A record of ours, which PyTorch ignores: the keys of storages that were NumPy arrays.
constexpr const char* kArrayKeysRecord = ".tensorsmith/ndarrays";

/// A record, by its path from the folder that holds data.pkl.
using FindRecord = std::function<std::optional<Extent>(const std::string& name)>;

class RecordReader {
 public:
  RecordReader(FindRecord find, Catalog& catalog) : find_(std::move(find)), catalog_(catalog) {}

  Parsed read(std::string format) {
    check_version();
    const std::string order = content("byteorder");
    if (!order.empty() && order != "little" && order != "big") {
      damaged("its byteorder record is neither little nor big");
    }
    is_big_endian_ = order == "big";
    StorageTable table = storages_in("data/");
    const Node root = unpickle("data.pkl", table);
    std::istringstream keys(content(kArrayKeysRecord));
    for (std::string key; keys >> key;) {
      if (!table.by_key.contains(key)) damaged("it marks a storage that it lacks as an array");
      table.by_key[key]->is_array = true;
    }
    if (!find_("constants.pkl")) return {std::move(format), root};
    StorageTable more = storages_in("constants/");
    add_constants(root, unpickle("constants.pkl", more));
    return {"torchscript", root};
  }

 private:
  // How large a record may be once it is inflated, if it holds no arrays.
  double allowance(const Extent& extent) const {
    if (!extent.deflated_size) return static_cast<double>(extent.size);
    return kFreePickleBytes + ratio() * static_cast<double>(*extent.deflated_size);
  }
  double ratio() const { return catalog_.budget.limits().max_inflation; }

  void check_inflation(const Extent& extent, double size, double allowed) const {
    if (size <= allowed) return;
    over_limit(text("inflates ", extent.label, " to ", extent.size, " bytes"), "max_inflation",
               ratio());
  }

  std::string content(const std::string& name) const {
    const std::optional<Extent> extent = find_(name);
    if (!extent) return {};
    check_inflation(*extent, static_cast<double>(extent->size), allowance(*extent));
    return extent->read(catalog_.verifies);
  }

  void check_version() const {
    std::string spelled = content(".data/version");
    if (spelled.empty()) spelled = content("version");
    std::int64_t version = 1;
    std::istringstream in(spelled);
    if (!spelled.empty() && !(in >> version && (in >> std::ws).eof())) {
      damaged("its version record is not a number");
    }
    if (version > kNewestVersion) {
      refuse("has archive version ", version, ", and this release reads up to ", kNewestVersion,
             "; upgrade tensorsmith");
    }
  }

  StorageTable storages_in(const char* folder) const {
    return {*catalog_.graph, [this, folder](const std::string& key, std::uint64_t /*size*/) {
              std::optional<Extent> extent = find_(folder + key);
              if (!extent) damaged("the record ", folder, shown(key), " is missing");
              return *std::move(extent);
            }};
  }

  // NumPy arrays lie within the pickle, and zeros deflate a thousandfold. So it may outgrow its
  // allowance, if it turns out that arrays are why.
  Node unpickle(const std::string& name, StorageTable& table) {
    const std::optional<Extent> found = find_(name);
    if (!found) damaged("the record ", name, " is missing");
    const Extent& extent = *found;
    const auto size = static_cast<double>(extent.size);
    const double allowed = std::min(size, allowance(extent));
    check_inflation(
        extent, size,
        allowed + kFreeArrayBytes + ratio() * static_cast<double>(extent.source->size()));
    catalog_.budget.earn(static_cast<std::uint64_t>(allowed));
    catalog_.budget.grant(kItemsPerArrayByte * (size - allowed));

    std::string pickle = extent.read(catalog_.verifies);
    MemorySource source(bytes_of(pickle), catalog_.name);
    Budget earned_above = catalog_.budget;
    Cursor cursor(source, 0, earned_above);
    const std::uint64_t arrays_before = catalog_.array_bytes;
    const Node root =
        read_pickle(cursor, catalog_,
                    {.resolve = [&](const Node& id) { return table.resolve(id); },
                     .watch =
                         [&](std::uint64_t opcodes) {
                           check_inflation(extent, static_cast<double>(opcodes), allowed);
                         }});
    // Before protocol 3, a byte may take two.
    check_inflation(extent, size,
                    allowed + 2 * static_cast<double>(catalog_.array_bytes - arrays_before));
    for (const auto& [key, stored] : table.by_key) stored->is_big_endian = is_big_endian_;
    return root;
  }

  // As an attribute of the module, where TorchScript's own code finds them.
  void add_constants(const Node& root, const Node& constants) const {
    Object* module = as<Object>(root);
    if (module == nullptr || !is_true(constants)) return;
    Graph& graph = *catalog_.graph;
    const Nodes* attributes = items_if(module->state, Collection::Dict);
    Nodes items = attributes != nullptr ? *attributes : Nodes{graph.text("state"), module->state};
    items.insert(items.end(), {graph.text("CONSTANTS"), constants});
    module->state = graph.dict(std::move(items));
  }

  FindRecord find_;
  Catalog& catalog_;
  bool is_big_endian_ = false;
};

// The folder of the shallowest data.pkl.
std::string root_in(const ZipDirectory& directory, const std::string& file) {
  constexpr std::string_view kPickle = "data.pkl";
  std::vector<std::string_view> roots;
  for (const ZipMember& member : directory.members()) {
    const std::string_view name = member.name;
    if ((name == kPickle || name.ends_with("/data.pkl")) && !name.starts_with("__MACOSX/")) {
      roots.push_back(name.substr(0, name.size() - kPickle.size()));
    }
  }
  const auto depth = [](std::string_view root) { return std::ranges::count(root, '/'); };
  std::ranges::sort(roots, {}, depth);
  if (roots.size() == 1 || (roots.size() > 1 && depth(roots[0]) < depth(roots[1]))) {
    return std::string(roots[0]);
  }
  std::vector<std::string> names;
  for (const ZipMember& member : directory.members()) names.emplace_back(member.name);
  const std::string message =
      text(file, " is a zip archive with ", roots.empty() ? "no data.pkl" : "several checkpoints",
           " (its first entry is '", shown(names.empty() ? "" : names[0]),
           "'); unzip it, and load the checkpoint that it holds");
  throw OtherArchiveError(message, file, std::move(names));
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

Parsed read_torch_zip(const File& file, Catalog& catalog) {
  const ZipDirectory directory(file.source);
  const std::string root = root_in(directory, file.source.name());
  const double ratio = catalog.budget.limits().max_inflation;
  double inflated = 0;
  const auto find = [&](const std::string& name) -> std::optional<Extent> {
    const ZipMember* member = directory.find(root + name);
    if (member == nullptr) return std::nullopt;
    Extent extent = directory.extent_of(*member, "record " + shown(name));
    if (extent.deflated_size) inflated += static_cast<double>(extent.size);
    if (inflated > kFreeInflatedBytes + ratio * static_cast<double>(file.source.size())) {
      over_limit(text("inflates to ", ByteSize{extent.size}, " or more"), "max_inflation", ratio);
    }
    return extent;
  };
  Parsed parsed = RecordReader(find, catalog).read("zip");
  parsed.end = directory.end();
  return parsed;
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
  return RecordReader(find, catalog).read("unzipped");
}

}  // namespace tensorsmith::detail
