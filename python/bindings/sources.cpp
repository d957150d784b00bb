// Python's buffers and file objects as things to read from.
#include "casters.h"

#include "io/bytes/file_source.h"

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

  ReadStyle style() const override { return {.is_concurrent = false, .widest_gap = 64 * kKiB}; }
  void scatter(std::uint64_t offset, std::span<const Bytes> parts) override {
    const WithGil gil;
    for (Bytes part : parts) {
      while (!part.empty()) {
        const auto view = py::memoryview::from_memory(part.data(), std::ssize(part));
        const auto got = with_view(view, [&] {
                           return call_python(read_into_.get(), offset, view);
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

}  // namespace

void bind_sources(py::module_& module) {
  using Shared = std::shared_ptr<Source>;
  py::class_<Source, Shared>(module, "Source")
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
      .def("after", [](const Shared& self, std::uint64_t start) -> Shared {
        if (start == 0) return self;
        return std::make_shared<PartSource>(self, start, self->size() - start);
      });
}

}  // namespace tensorsmith::python
