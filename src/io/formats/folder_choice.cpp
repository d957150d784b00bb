#include "io/formats/folder_choice.h"

#include <algorithm>

#include "io/formats/json.h"

namespace tensorsmith::detail {
namespace {

std::string choose_among(const std::set<std::string>& names) {
  for (const std::string_view ending : {".safetensors.index.json", ".index.json", ".safetensors",
                                        "model.bin", ".pt", ".pth", ".ckpt"}) {
    std::vector<std::string> found;
    std::ranges::copy_if(names, std::back_inserter(found), [&](const std::string& name) {
      return name.ends_with(ending) && !name.starts_with('.');
    });
    if (found.empty()) continue;
    if (!ending.ends_with(".json") && found[0].find("-of-0") != std::string::npos) {
      refuse("holds shards such as ", quoted_name(found[0]),
             " but no index; download the .index.json file too");
    }
    if (found.size() == 1) return found[0];
    refuse("holds several checkpoints, such as ", quoted_name(found[0]), " and ",
           quoted_name(found[1]), "; give the path of one");
  }
  refuse(
      "is a folder with no shard index, weights file or data.pkl; give the path of the "
      "checkpoint");
}

}  // namespace

Parsed read_weights_in(const Folder& folder, Catalog& catalog) {
  const std::string chosen = choose_among(folder.list());
  std::shared_ptr<Source> source = folder.open(chosen);
  if (!source) refuse("holds ", quoted_name(chosen), ", which is not a file; give the path of one");
  catalog.name = source->name();
  return read_file({catalog.keep(std::move(source)), &folder, chosen}, catalog);
}

}  // namespace tensorsmith::detail
