// The formats from before PyTorch 1.6: a stream of pickles and raw storages, and a tar.
#pragma once

#include "io/formats/formats.h"

namespace tensorsmith::detail {

/// A plain pickle is read too.
Parsed read_legacy_stream(const File& file, Catalog& catalog);
Parsed read_legacy_tar(const File& file, Catalog& catalog);
/// A legacy stream that lies in a string of another pickle.
Node read_embedded_storage(Source& source, Catalog& catalog);

}  // namespace tensorsmith::detail
