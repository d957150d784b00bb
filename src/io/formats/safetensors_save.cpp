#include "io/formats/safetensors_save.h"

#include <algorithm>
#include <iomanip>
#include <set>

#include "core/checked.h"
#include "io/bytes/atomic_file.h"
#include "io/formats/shard_index.h"
#include "io/transfer/serializer.h"
#include "tensorsmith/error.h"

namespace tensorsmith {
namespace detail {
namespace {

namespace fs = std::filesystem;

// Strided tensors are packed on their device in batches of about this size.
constexpr std::uint64_t kPackedBatch = 64 * kMiB;

std::uint64_t total_bytes(const TensorList& tensors) {
  std::uint64_t total = 0;
  for (const auto& [name, tensor] : tensors) total += tensor.nbytes();
  return total;
}

// Reports a step that begins `before` bytes into a longer piece of work.
Progress as_step(const Progress& progress, std::uint64_t before, std::uint64_t total) {
  if (!progress) return {};
  return [=](std::uint64_t done, std::uint64_t) { progress(before + done, total); };
}

std::vector<TensorList> fill_shards(const TensorList& tensors, std::uint64_t limit) {
  std::vector<TensorList> shards(1);
  std::uint64_t size = 0;
  for (const auto& named : tensors) {
    size += named.second.nbytes();
    if (limit > 0 && size > limit && !shards.back().empty()) {
      shards.emplace_back();
      size = named.second.nbytes();
    }
    shards.back().push_back(named);
  }
  return shards;
}

/// The files of one name: `model.safetensors`, or its index and shards.
class ShardSet {
 public:
  ShardSet(const fs::path& path, const SaveOptions& options)
      : path_(path), index_(path.string() + ".index.json"), options_(options) {
    try {
      if (!fs::is_regular_file(index_)) return;
      for (const auto& [name, file] : parse_shard_index(index_)) {
        if (is_shard_name(file)) obsolete_.insert(path_.parent_path() / file);
      }
      had_index_ = true;
    } catch (const CheckpointError&) {
      had_index_ = false;  // Not an index, so nothing that it names is ours to remove.
    }
  }

  void save_whole(const TensorList& tensors, const Progress& progress) {
    save_file(path_, tensors, progress);
    if (had_index_) fs::remove(index_);
    remove_all(obsolete_);
  }

  // Renaming an index is the only atomic step that there is. So shards are written under
  // provisional names, which one index points to while the final names are taken over.
  void save_shards(const std::vector<TensorList>& shards, std::uint64_t total,
                   const Progress& progress) {
    std::vector<fs::path> provisional;
    std::vector<fs::path> final;
    const std::string tag = temporary_name("").stem().string();
    try {
      std::uint64_t done = 0;
      for (const TensorList& shard : shards) {
        final.push_back(shard_path(final.size() + 1, shards.size()));
        provisional.emplace_back(final.back().string() + tag);
        save_file(provisional.back(), shard, as_step(progress, done, total));
        done += total_bytes(shard);
      }
      save_index(shards, provisional, total);
    } catch (...) {
      remove_all({provisional.begin(), provisional.end()});
      throw;
    }
    for (std::size_t i = 0; i < shards.size(); ++i) {
      obsolete_.erase(final[i]);
      take_name(provisional[i], final[i]);
    }
    if (options_.durable) flush_folder_of(path_);
    save_index(shards, final, total);
    obsolete_.insert(provisional.begin(), provisional.end());
    obsolete_.insert(path_);
    remove_all(obsolete_);
  }

 private:
  bool is_shard_name(const std::string& file) const {
    return file.starts_with(path_.stem().string() + "-0") &&
           file.find("-of-") != std::string::npos && file.find('/') == std::string::npos;
  }

  fs::path shard_path(std::size_t number, std::size_t count) const {
    return path_.parent_path() / text(path_.stem().string(), '-', std::setfill('0'), std::setw(5),
                                      number, "-of-", std::setw(5), count,
                                      path_.extension().string());
  }

  void save_file(const fs::path& path, const TensorList& tensors, const Progress& progress) const {
    AtomicFile file(path, options_.durable);
    write_safetensors(file, tensors, options_.metadata, progress);
    file.commit();
  }

  void save_index(const std::vector<TensorList>& shards, const std::vector<fs::path>& files,
                  std::uint64_t total) const {
    WeightMap weights;
    for (std::size_t i = 0; i < shards.size(); ++i) {
      for (const auto& named : shards[i]) weights.emplace_back(named.first, files[i].filename());
    }
    AtomicFile file(index_, options_.durable);
    const WritePart content{format_shard_index(weights, total)};
    write_parts(file, {&content, 1}, false);
    file.commit();
  }

  static void take_name(const fs::path& file, const fs::path& name) {
    std::error_code failed;
    if (const fs::file_status old = fs::status(name, failed); fs::is_regular_file(old)) {
      fs::permissions(file, old.permissions(), failed);
    }
    fs::remove(name);
    fs::create_hard_link(file, name, failed);
    if (failed) fs::rename(file, name);  // FAT has no links.
  }

  static void remove_all(const std::set<fs::path>& files) {
    std::error_code ignored;
    for (const fs::path& file : files) fs::remove(file, ignored);
  }

  fs::path path_;
  fs::path index_;
  const SaveOptions& options_;
  std::set<fs::path> obsolete_;
  bool had_index_ = false;
};

}  // namespace

void write_safetensors(Sink& sink, TensorList tensors, const Metadata& metadata,
                       const Progress& progress) {
  // Widest first, so that every tensor is aligned in the file.
  std::ranges::stable_sort(tensors, std::greater(),
                           [](const auto& named) { return itemsize(named.second.dtype()); });
  std::vector<WritePart> parts{{format_safetensors_header(tensors, metadata)}};
  const std::uint64_t start = sink.size();
  const std::uint64_t total = parts[0].size() + total_bytes(tensors);
  std::uint64_t packed = 0;
  const auto flush = [&] {
    write_parts(sink, parts, false, as_step(progress, sink.size() - start, total));
    parts.clear();
    packed = 0;
  };
  for (const auto& [name, tensor] : tensors) {
    if (tensor.numel() == 0) continue;
    const Tensor dense = tensor.contiguous();
    parts.push_back({.storage = dense.storage(),
                     .storage_offset = static_cast<std::uint64_t>(dense.storage_offset() *
                                                                  itemsize(dense.dtype())),
                     .storage_size = static_cast<std::uint64_t>(dense.nbytes())});
    if (!tensor.is_contiguous()) packed += dense.nbytes();
    if (packed >= kPackedBatch) flush();
  }
  flush();
}

void save_safetensors(const TensorList& tensors, const fs::path& path, const SaveOptions& options,
                      const Progress& progress) {
  const std::vector<TensorList> shards = fill_shards(tensors, options.max_shard_size);
  ShardSet set(path, options);
  if (shards.size() == 1) {
    set.save_whole(tensors, progress);
  } else {
    set.save_shards(shards, total_bytes(tensors), progress);
  }
}

}  // namespace detail

void save_safetensors(const NamedTensors& tensors, const std::filesystem::path& path,
                      const SaveOptions& options) {
  detail::save_safetensors({tensors.begin(), tensors.end()}, path, options, {});
}

}  // namespace tensorsmith
