#include "core/text.h"
#include "tensorsmith/checkpoint.h"
#include "tensorsmith/error.h"
#include "tensorsmith/safetensors.h"

namespace tensorsmith {

struct SafetensorsFile::Contents : Checkpoint {
  using Checkpoint::Checkpoint;
};

SafetensorsFile::SafetensorsFile(const std::filesystem::path& path)
    : contents_(std::make_shared<Contents>(path)) {
  if (contents_->format() == "safetensors" || contents_->format() == "sharded") return;
  throw CheckpointError(detail::text(
      path.string(), " is not a safetensors file; open it as a tensorsmith::Checkpoint"));
}

const Metadata& SafetensorsFile::metadata() const { return contents_->metadata(); }

NamedTensors SafetensorsFile::describe() const { return contents_->describe(); }

Tensor SafetensorsFile::load(const std::string& name, Device device) const {
  return contents_->load(name, device);
}

NamedTensors SafetensorsFile::load_many(const std::vector<std::string>& names,
                                        Device device) const {
  return contents_->load_many(names, device);
}

NamedTensors SafetensorsFile::load_all(Device device) const { return contents_->load_all(device); }

}  // namespace tensorsmith
