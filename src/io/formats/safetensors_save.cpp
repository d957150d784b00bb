#include "io/formats/safetensors_save.h"

#include <algorithm>
#include <iostream>

#include "core/checked.h"
#include "core/text.h"
#include "io/bytes/in_place_file.h"
#include "io/formats/json.h"
#include "io/formats/shard_index.h"
#include "io/formats/shard_set.h"
#include "io/transfer/serializer.h"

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

std::string index_of(const std::vector<TensorList>& shards, const ShardSet::Names& files,
                     std::uint64_t total) {
  WeightMap weights;
  for (std::size_t i = 0; i < shards.size(); ++i) {
    for (const auto& named : shards[i]) weights.emplace_back(named.first, files[i]);
  }
  if (!is_utf8(files.front())) {
    throw std::invalid_argument("an index can only name shards in UTF-8; choose another name");
  }
  std::string index = format_shard_index(weights, total);
  if (index.size() > kLargestHeader) {
    throw std::invalid_argument(text("an index may have ", kLargestHeader, " bytes, and this has ",
                                     index.size(), "; save fewer tensors, or shorten their names"));
  }
  return index;
}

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

std::vector<std::string> save_safetensors(const TensorList& tensors, const fs::path& path,
                                          const SaveOptions& options, const Progress& progress,
                                          const Waiting& waiting) {
  const std::vector<TensorList> shards = fill_shards(tensors, options.max_shard_size);
  const auto write_whole = [&](Sink& sink) {
    write_safetensors(sink, tensors, options.metadata, progress);
  };
  if (is_written_in_place(path)) {
    if (shards.size() > 1) {
      throw std::invalid_argument(text("cannot save shards as ", path.string(),
                                       ", which is not an ordinary file; give a path such as "
                                       "folder/model.safetensors"));
    }
    InPlaceFile file(path, options.durable, waiting);
    write_whole(file);
    file.commit();
    return {};
  }

  ShardSet set(path, options.durable, waiting);
  if (shards.size() == 1) {
    set.save_whole(write_whole);
    return set.warnings();
  }
  const std::uint64_t total = total_bytes(tensors);
  std::uint64_t before = 0;
  std::vector<ShardSet::Write> writers;
  for (const TensorList& shard : shards) {
    writers.emplace_back([&, step = as_step(progress, before, total)](Sink& sink) {
      write_safetensors(sink, shard, options.metadata, step);
    });
    before += total_bytes(shard);
  }
  set.save_shards(writers, [&](const auto& files) { return index_of(shards, files, total); });
  return set.warnings();
}

}  // namespace detail

void save_safetensors(const NamedTensors& tensors, const std::filesystem::path& path,
                      const SaveOptions& options) {
  for (const std::string& warning :
       detail::save_safetensors({tensors.begin(), tensors.end()}, path, options, {}, {})) {
    std::clog << "tensorsmith: " << warning << '\n';
  }
}

}  // namespace tensorsmith
