#include "io/formats/shard_index.h"

#include <algorithm>
#include <set>

#include "core/text.h"
#include "io/bytes/source.h"
#include "io/formats/json.h"
#include "io/formats/safetensors_header.h"
#include "tensorsmith/error.h"

namespace tensorsmith::detail {
namespace {

namespace fs = std::filesystem;

// Judged by spelling alone, so that shards may be symlinks, as in the Hugging Face cache.
bool stays_in_folder(const std::string& file) {
  const fs::path path(file);
  return !file.empty() && path.is_relative() && file.find('\0') == std::string::npos &&
         std::find(path.begin(), path.end(), "..") == path.end();
}

}  // namespace

WeightMap parse_shard_index(const fs::path& index) {
  const auto source = FileSource::open(index);
  if (source->size() > kLargestHeader) {
    throw CheckpointError(text(index.string(),
                               " is too large to be a shard index; give the path "
                               "of the model's .index.json file"));
  }
  std::string content = source->read_text(0, source->size());
  if (content.starts_with("\xef\xbb\xbf")) content.erase(0, 3);
  JsonReader json(content, index.string());
  std::optional<WeightMap> weights;
  std::set<std::string> names;
  json.object([&](const std::string& key) {
    if (key != "weight_map") return json.skip();
    if (weights) json.fail("weight_map appears twice");
    weights.emplace();
    json.object([&](std::string name) {
      std::string file = json.string();
      if (!names.insert(name).second) json.fail(text(quoted_name(name), " appears twice"));
      if (!stays_in_folder(file)) {
        json.fail(text("the shard ", quoted_name(file), " lies outside the index's folder"));
      }
      weights->emplace_back(std::move(name), std::move(file));
    });
  });
  json.expect_end();
  if (!weights) {
    throw CheckpointError(text(index.string(),
                               " is not a checkpoint: it is JSON with no weight_map, such as a "
                               "configuration or a server's error; give the file of weights"));
  }
  return *weights;
}

WeightMap read_shard_index(const fs::path& index) {
  WeightMap weights = parse_shard_index(index);
  std::set<std::string> files;
  for (const auto& [name, file] : weights) {
    std::error_code ignored;
    if (files.insert(file).second && !fs::is_regular_file(index.parent_path() / file, ignored)) {
      throw CheckpointError(text(index.string(), " names the shard ", quoted_name(file),
                                 ", which is missing; download it into the same folder"));
    }
  }
  return weights;
}

std::string format_shard_index(const WeightMap& weights, std::uint64_t total_size) {
  std::string json =
      text("{\n  \"metadata\": {\n    \"total_size\": ", total_size, "\n  },\n  \"weight_map\": {");
  for (const auto& [name, file] : weights) {
    json +=
        (json.back() == '{' ? "\n    " : ",\n    ") + json_string(name) + ": " + json_string(file);
  }
  return json + "\n  }\n}\n";
}

fs::path find_weights(const fs::path& folder) {
  std::set<std::string> names;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder)) {
    const std::string name = entry.path().filename().string();
    if (!name.starts_with('.')) names.insert(name);
  }
  for (const std::string_view ending : {".safetensors.index.json", ".index.json", ".safetensors",
                                        "model.bin", ".pt", ".pth", ".ckpt"}) {
    std::vector<std::string> found;
    std::ranges::copy_if(names, std::back_inserter(found),
                         [&](const std::string& name) { return name.ends_with(ending); });
    if (found.empty()) continue;
    if (!ending.ends_with(".json") && found[0].find("-of-0") != std::string::npos) {
      throw CheckpointError(text(folder.string(), " holds shards such as ", quoted_name(found[0]),
                                 " but no index; download the .index.json file too"));
    }
    if (found.size() == 1) return folder / found[0];
    throw CheckpointError(text(folder.string(), " holds several checkpoints, such as ",
                               quoted_name(found[0]), " and ", quoted_name(found[1]),
                               "; give the path of one"));
  }
  throw CheckpointError(text(folder.string(),
                             " is a folder with no shard index, weights file or "
                             "data.pkl; give the path of the checkpoint"));
}

void throw_shard_mismatch(const fs::path& index, const std::string& shard,
                          const std::string& tensor, bool listed) {
  throw CheckpointError(text(index.string(), listed ? " places tensor " : " does not place tensor ",
                             quoted_name(tensor), " in ", quoted_name(shard),
                             listed ? ", which lacks it" : ", which holds it",
                             "; take the index and its shards from the same revision"));
}

}  // namespace tensorsmith::detail
