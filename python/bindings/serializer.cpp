// Sources, sinks, the Serializer, and the formats that the core reads.
#include "casters.h"

#include "io/formats/recognise.h"
#include "io/formats/safetensors_save.h"
#include "io/formats/shard_index.h"
#include "io/transfer/serializer.h"

namespace tensorsmith::python {
namespace {

using namespace detail;

// A view of our memory is released before the memory is, in case the file object kept it.
template <typename Use>
py::object with_view(const py::memoryview& view, const Use& use) {
  try {
    py::object result = use();
    view.attr("release")();
    return result;
  } catch (const py::error_already_set&) {
    view.attr("release")();
    throw;
  }
}

/// Reads through a Python function `read_into(offset, view)` that returns how much it read.
class CallbackSource final : public Source {
 public:
  CallbackSource(py::handle read_into, std::string name, std::uint64_t size)
      : Source(std::move(name), size), read_into_(keep_alive(read_into)) {}

  bool is_concurrent() const override { return false; }
  void scatter(std::uint64_t offset, std::span<const Bytes> parts) override {
    const WithGil gil;
    for (Bytes part : parts) {
      while (!part.empty()) {
        const auto view = py::memoryview::from_memory(part.data(), std::ssize(part));
        const auto got = with_view(view, [&] {
                           return py::handle(read_into_.get())(offset, view);
                         }).cast<std::size_t>();
        if (got == 0 || got > part.size()) throw_ended_at(offset);
        part = part.subspan(got);
        offset += got;
      }
    }
  }

 private:
  std::shared_ptr<PyObject> read_into_;
};

class BufferSource final : public MemorySource {
 public:
  BufferSource(const py::memoryview& view, std::string name)
      : MemorySource(bytes_of(view), std::move(name)), view_(keep_alive(view)) {}

 private:
  static std::span<const std::byte> bytes_of(const py::memoryview& view) {
    const Py_buffer* buffer = PyMemoryView_GET_BUFFER(view.ptr());
    return {static_cast<const std::byte*>(buffer->buf), static_cast<std::size_t>(buffer->len)};
  }

  std::shared_ptr<PyObject> view_;
};

/// Writes through a Python function that takes all of a `bytes`.
class CallbackSink final : public Sink {
 public:
  explicit CallbackSink(py::handle write) : write_(keep_alive(write)) {}

  void write(std::uint64_t /*offset*/, std::span<const std::byte> bytes) override {
    const WithGil gil;
    py::handle(write_.get())(py::bytes(reinterpret_cast<const char*>(bytes.data()), bytes.size()));
  }

 private:
  std::shared_ptr<PyObject> write_;
};

// Also lets Ctrl-C through.
Progress reporting_to(py::handle callback) {
  return [callback](std::uint64_t done, std::uint64_t total) {
    const WithGil gil;
    if (PyErr_CheckSignals() != 0) throw py::error_already_set();
    if (!callback.is_none()) callback(done, total);
  };
}

// The fields of the package's `Range`, in order.
ReadRange range_from(const py::tuple& fields) {
  ReadRange range{fields[0].cast<std::shared_ptr<Source>>(),
                  fields[1].cast<std::uint64_t>(),
                  fields[2].cast<std::uint64_t>(),
                  fields[3].cast<std::string>(),
                  fields[4].cast<std::optional<Storage>>(),
                  fields[5].cast<std::uint64_t>(),
                  fields[6].cast<std::optional<std::uint32_t>>(),
                  fields[7].cast<std::optional<std::uint64_t>>(),
                  fields[8].cast<std::uint32_t>()};
  if (!fields[9].is_none()) {
    const auto [from, to] = fields[9].cast<std::pair<DType, DType>>();
    range.cast = {from, to};
  }
  return range;
}

// bytes, (bytes, where the previous part's CRC goes), or a storage.
WritePart part_from(py::handle part) {
  if (py::isinstance<py::bytes>(part)) return {part.cast<std::string>()};
  if (py::isinstance<py::tuple>(part)) {
    auto [literal, crc_at] = part.cast<std::pair<std::string, std::size_t>>();
    return {std::move(literal), crc_at};
  }
  const auto& storage = part.cast<const Storage&>();
  return {.storage = storage, .storage_size = static_cast<std::uint64_t>(storage.nbytes())};
}

using NamedVariables = std::vector<std::pair<std::string, Variable>>;

TensorList tensors_of(const NamedVariables& variables) {
  TensorList tensors;
  for (const auto& [name, variable] : variables) tensors.emplace_back(name, variable.value());
  return tensors;
}

void bind_reading(py::module_& module) {
  using Shared = std::shared_ptr<Source>;
  py::class_<Source, Shared>(module, "Source")
      .def_static("of_path",
                  [](const std::filesystem::path& path, bool keep_open) -> Shared {
                    return FileSource::open(path, keep_open);
                  })
      .def_static("of_descriptor",
                  [](int file, const std::string& name) -> Shared {
                    return FileSource::duplicate(file, name);
                  })
      .def_static("of_buffer",
                  [](const py::memoryview& view, std::string name) -> Shared {
                    return std::make_shared<BufferSource>(view, std::move(name));
                  })
      .def_static("of_callback",
                  [](py::handle read_into, std::string name, std::uint64_t size) -> Shared {
                    return std::make_shared<CallbackSource>(read_into, std::move(name), size);
                  })
      .def_property_readonly("size", &Source::size)
      .def("check_range", &Source::check_range)
      .def("map", &Source::map)
      .def("read", [](Source& self, std::uint64_t offset, std::uint64_t size) {
        std::string bytes;
        {
          const WithoutGil released;
          bytes = self.read_text(offset, size);
        }
        return py::bytes(bytes);
      });
  module.def("read_ranges", [](const py::list& given, py::handle progress) {
    std::vector<ReadRange> ranges;
    ranges.reserve(given.size());
    for (const py::handle fields : given)
      ranges.push_back(range_from(py::reinterpret_borrow<py::tuple>(fields)));
    const WithoutGil released;
    read_ranges(ranges, reporting_to(progress));
  });
  module.def("recognise", [](Source& source, std::uint64_t start) {
    constexpr const char* kNames[] = {"zip", "pickles", "tar", "safetensors", "index"};
    const std::string head =
        source.read_text(start, std::min(kRecognitionBytes, source.size() - start));
    return kNames[static_cast<int>(recognise(head, source.name()))];
  });
  module.def("read_safetensors_header", [](Source& source, std::uint64_t start) {
    const SafetensorsHeader header = read_safetensors_header(source, start);
    py::list entries;
    for (const SafetensorsEntry& entry : header.entries) {
      entries.append(py::make_tuple(entry.name, entry.dtype, entry.shape,
                                    Layout(entry.shape).strides(), entry.offset, entry.size));
    }
    return std::pair(entries, header.metadata);
  });
  module.def("read_shard_index", &read_shard_index);
  module.def("find_weights", [](const std::filesystem::path& folder) {
    return py::bytes(find_weights(folder).string());
  });
  module.def("throw_shard_mismatch", &throw_shard_mismatch);
}

void bind_writing(py::module_& module) {
  const py::class_<Sink> sink_class(module, "Sink");
  py::class_<CallbackSink, Sink>(module, "CallbackSink").def(py::init<py::handle>());
  py::class_<AtomicFile, Sink>(module, "AtomicFile")
      .def(py::init([](const std::filesystem::path& path, bool durable) {
        const WithoutGil released;  // Opening a pipe waits for its reader.
        return std::make_unique<AtomicFile>(path, durable);
      }))
      .def("commit", &AtomicFile::commit, kWithoutGil)
      .def("discard", &AtomicFile::discard, kWithoutGil);
  module.def("write_parts", [](Sink& sink, const py::list& given, py::handle progress) {
    std::vector<WritePart> parts;
    parts.reserve(given.size());
    for (const py::handle part : given) parts.push_back(part_from(part));
    const WithoutGil released;
    return write_parts(sink, parts, true, reporting_to(progress));
  });
  module.def(
      "write_safetensors",
      [](Sink& sink, const NamedVariables& tensors, const Metadata& metadata, py::handle progress) {
        write_safetensors(sink, tensors_of(tensors), metadata, reporting_to(progress));
      },
      kWithoutGil);
  module.def(
      "save_safetensors",
      [](const std::filesystem::path& path, const NamedVariables& tensors, const Metadata& metadata,
         std::uint64_t max_shard_size, bool durable, py::handle progress) {
        save_safetensors(tensors_of(tensors), path, {metadata, max_shard_size, durable},
                         reporting_to(progress));
      },
      kWithoutGil);
}

}  // namespace

void bind_serializer(py::module_& module) {
  bind_reading(module);
  bind_writing(module);
}

}  // namespace tensorsmith::python
