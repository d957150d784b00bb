#pragma once

#include "io/bytes/file_sink.h"
#include "io/formats/safetensors_header.h"
#include "io/transfer/job.h"

namespace tensorsmith::detail {

void write_safetensors(Sink& sink, TensorList tensors, const Metadata& metadata,
                       const Progress& progress);

/// As the public function, but shards are filled in the list's order. Returns its warnings.
std::vector<std::string> save_safetensors(const TensorList& tensors,
                                          const std::filesystem::path& path,
                                          const SaveOptions& options, const Progress& progress,
                                          const Waiting& waiting);

}  // namespace tensorsmith::detail
