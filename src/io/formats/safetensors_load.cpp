#include <algorithm>
#include <set>
#include <stdexcept>

#include "core/text.h"
#include "io/formats/json.h"
#include "io/formats/recognise.h"
#include "io/formats/safetensors_header.h"
#include "io/formats/shard_index.h"
#include "io/transfer/serializer.h"
#include "ops/local_copy.h"
#include "tensorsmith/error.h"
#include "tensorsmith/safetensors.h"

namespace tensorsmith {

using namespace detail;

namespace {

Container container_of(Source& source) {
  return recognise(source.read_text(0, std::min(source.size(), kRecognitionBytes)), source.name());
}

}  // namespace

struct SafetensorsFile::Contents {
  struct Located {
    std::shared_ptr<Source> source;
    SafetensorsEntry entry;
  };

  std::map<std::string, Located> read_file(const std::shared_ptr<Source>& source) {
    if (container_of(*source) != Container::Safetensors) {
      throw CheckpointError(text(source->name(),
                                 " is not a safetensors file; `tensorsmith convert` "
                                 "makes one from a PyTorch checkpoint"));
    }
    SafetensorsHeader header = read_safetensors_header(*source);
    metadata.merge(header.metadata);
    std::map<std::string, Located> found;
    for (const SafetensorsEntry& entry : header.entries) found[entry.name] = {source, entry};
    return found;
  }

  void read_shards() {
    std::map<std::string, std::map<std::string, Located>> shards;
    for (const auto& [name, file] : read_shard_index(path)) {
      if (!shards.contains(file))
        shards[file] = read_file(FileSource::open(path.parent_path() / file));
      auto node = shards[file].extract(name);
      if (!node) throw_shard_mismatch(path, file, name, true);
      tensors.insert(std::move(node));
    }
    for (const auto& [file, unlisted] : shards) {
      for (const auto& [name, located] : unlisted) {
        if (!tensors.contains(name)) throw_shard_mismatch(path, file, name, false);
      }
    }
  }

  std::filesystem::path path;
  std::map<std::string, Located> tensors;
  Metadata metadata;
};

SafetensorsFile::SafetensorsFile(const std::filesystem::path& path) {
  auto contents = std::make_shared<Contents>();
  contents->path = std::filesystem::is_directory(path) ? find_weights(path) : path;
  const std::shared_ptr<Source> source = FileSource::open(contents->path);
  if (container_of(*source) == Container::ShardIndex) {
    contents->read_shards();
  } else {
    contents->tensors = contents->read_file(source);
  }
  contents_ = std::move(contents);
}

const Metadata& SafetensorsFile::metadata() const { return contents_->metadata; }

NamedTensors SafetensorsFile::describe() const { return load_all(DeviceType::Meta); }

Tensor SafetensorsFile::load(const std::string& name, Device device) const {
  return load_many({name}, device).at(name);
}

NamedTensors SafetensorsFile::load_many(const std::vector<std::string>& names,
                                        Device device) const {
  NamedTensors loaded;
  std::vector<ReadRange> ranges;
  for (const std::string& name : std::set(names.begin(), names.end())) {
    const auto found = contents_->tensors.find(name);
    if (found == contents_->tensors.end()) {
      throw std::out_of_range(text(contents_->path.string(), " has no tensor ", quoted_name(name),
                                   "; describe() lists those that it has"));
    }
    const auto& [source, entry] = found->second;
    const Tensor tensor = allocate_tensor(Layout(entry.shape), entry.dtype, device);
    loaded.emplace(name, tensor);
    if (device.type() == DeviceType::Meta) continue;
    ranges.push_back(
        {source, entry.offset, entry.size, "tensor " + quoted_name(name), tensor.storage()});
  }
  read_ranges(ranges);
  return loaded;
}

NamedTensors SafetensorsFile::load_all(Device device) const {
  std::vector<std::string> names;
  names.reserve(contents_->tensors.size());
  for (const auto& [name, located] : contents_->tensors) names.push_back(name);
  return load_many(names, device);
}

}  // namespace tensorsmith
