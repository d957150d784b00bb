// Storages, and the tensor's state, views and writes.
#include "casters.h"

#include "core/element.h"
#include "core/memory.h"
#include "core/text.h"
#include "tensorsmith/factories.h"

namespace tensorsmith::python {
namespace {

namespace autograd = detail::autograd;

std::int64_t index_from(py::handle number, PyObject* on_overflow) {
  const Py_ssize_t value = PyNumber_AsSsize_t(number.ptr(), on_overflow);
  if (value == -1 && PyErr_Occurred() != nullptr) throw py::error_already_set();
  return value;
}

Index parse_index(py::handle item) {
  if (item.is_none()) return NewAxis{};
  if (item.ptr() == Py_Ellipsis) return Ellipsis{};
  if (PySlice_Check(item.ptr())) {
    const auto bound = [](PyObject* number) {
      return number == Py_None ? std::nullopt : std::optional(index_from(number, nullptr));
    };
    const auto* slice = reinterpret_cast<PySliceObject*>(item.ptr());
    return Slice{bound(slice->start), bound(slice->stop), bound(slice->step).value_or(1)};
  }
  if (PyLong_CheckExact(item.ptr())) return index_from(item, PyExc_IndexError);
  const std::optional<Scalar> number = scalar_from(item);
  if (number && std::holds_alternative<std::int64_t>(number->value()))
    return std::get<std::int64_t>(number->value());
  throw py::index_error(
      detail::text("a tensor is indexed by integers, slices, None and ..., not by ",
                   Py_TYPE(item.ptr())->tp_name, "; use index_select or where"));
}

autograd::View indexer(py::handle key) {
  if (PyLong_CheckExact(key.ptr())) {
    return [position = index_from(key, PyExc_IndexError)](const Tensor& tensor) {
      return tensor[position];
    };
  }
  return [indices = indices_from(key)](const Tensor& tensor) { return tensor.index(indices); };
}

template <typename... Arguments>
auto view_by(Tensor (Tensor::*method)(Arguments...) const) {
  return [method](const Variable& self, Arguments... arguments) {
    return autograd::view(self,
                          [=](const Tensor& tensor) { return (tensor.*method)(arguments...); });
  };
}

template <typename... Arguments>
auto rearranged_by(const char* name, Tensor (Tensor::*method)(Arguments...) const) {
  return [name, method](const Variable& self, Arguments... arguments) {
    return autograd::same_elements(name, self, (self.value().*method)(arguments...));
  };
}

template <typename Size>
auto split_by(std::vector<Tensor> (Tensor::*method)(Size, std::int64_t) const) {
  return [method](const Variable& self, Size size, std::int64_t dim) {
    std::vector<Variable> pieces;
    std::int64_t start = 0;
    for (const Tensor& piece : (self.value().*method)(size, dim)) {
      pieces.push_back(view_by(&Tensor::narrow)(self, dim, start, piece.size(dim)));
      start += piece.size(dim);
    }
    return pieces;
  };
}

py::object write(const py::object& self, const autograd::View& view, const autograd::Input& source,
                 bool non_blocking = false) {
  auto& variable = self.cast<Variable&>();
  {
    const WithoutGil released;
    autograd::assign(variable, view, source, non_blocking);
  }
  return self;
}

Tensor whole(const Tensor& tensor) { return tensor; }

py::object fill(const py::object& self, py::handle value) {
  const std::optional<Scalar> number = scalar_from(value);
  if (!number) throw py::type_error("fill_ takes one number; use copy_ for a tensor of them");
  const bool has_gradient =
      py::isinstance<Variable>(value) && value.cast<const Variable&>().requires_grad();
  return write(self, whole, has_gradient ? input_from(value) : *number);
}

py::bytes bytes_of(const Variable& self) {
  py::bytes result(nullptr, static_cast<std::size_t>(self.value().nbytes()));
  char* destination = PyBytes_AsString(result.ptr());
  {
    const WithoutGil released;
    self.value().copy_to_host(destination);
  }
  return result;
}

void bind_storage(py::module_& module) {
  py::class_<Storage>(module, "Storage")
      .def(py::init([](std::int64_t nbytes, Device device) {
        const WithoutGil released;
        return Storage(nbytes, device);
      }))
      .def("nbytes", &Storage::nbytes)
      .def("device", &Storage::device)
      .def("identity",
           [](const Storage& self) { return detail::flat_address(&self.memory()).offset; })
      .def("to", &Storage::to, kWithoutGil)
      .def(
          "copy",
          [](const Storage& self, const Storage& source, bool non_blocking) {
            self.copy_(source, non_blocking);
          },
          kWithoutGil);
}

void bind_state(py::class_<Variable>& tensor) {
  tensor.def(py::init([](const Variable& other) { return Variable(other.value()); }))
      .def_property_readonly(
          "dtype", [](const Variable& self) { return self.value().dtype(); },
          "The type of the elements.")
      .def_property_readonly(
          "device", [](const Variable& self) { return self.value().device(); },
          "Where the data lies.")
      .def_property_readonly(
          "ndim", [](const Variable& self) { return self.value().dim(); },
          "The number of dimensions.")
      .def_property("requires_grad", &Variable::requires_grad, &Variable::set_requires_grad,
                    "Whether gradients flow back to this tensor.")
      .def_property_readonly("is_leaf", &Variable::is_leaf,
                             "Whether no recorded operation made this tensor.")
      .def(
          "numel", [](const Variable& self) { return self.value().numel(); },
          "The number of elements.")
      .def(
          "storage_offset", [](const Variable& self) { return self.value().storage_offset(); },
          "Where the first element lies in the storage, in elements.")
      .def(
          "is_contiguous", [](const Variable& self) { return self.value().is_contiguous(); },
          "Whether the elements are adjacent and in row-major order.")
      .def(
          "detach", [](const Variable& self) { return Variable(self.value()); },
          "The same data, with no gradient history.")
      .def(
          "item", [](const Variable& self) { return self.value().item(); }, kWithoutGil,
          "The only element, as a Python number.")
      .def("_sizes", [](const Variable& self) { return self.value().shape(); })
      .def("_strides", [](const Variable& self) { return self.value().strides(); })
      .def("_storage", [](const Variable& self) { return self.value().storage(); })
      .def("_operation", &Variable::operation)
      .def("_set_data", [](Variable& self, const Variable& data) { self.set_value(data.value()); })
      .def(
          "_grad", [](const Variable& self) { return std::optional<Variable>(self.grad()); },
          kWithoutGil)
      .def(
          "_set_grad", [](Variable& self, const Variable* grad) { self.set_grad(value_if(grad)); },
          kWithoutGil)
      .def(
          "_backward",
          [](const Variable& self, const Variable* gradient, bool retain) {
            self.backward(value_if(gradient), retain);
          },
          kWithoutGil)
      .def("_bytes", &bytes_of)
      .def("_numbers", [](const Variable& self) {
        const py::bytes held = bytes_of(self);
        const auto* at = reinterpret_cast<const std::byte*>(std::string_view(held).data());
        const DType dtype = self.value().dtype();
        py::list numbers;
        for (std::int64_t i = 0; i < self.value().numel(); ++i)
          numbers.append(detail::decode(at + i * itemsize(dtype), dtype));
        return numbers;
      });
}

void bind_views(py::class_<Variable>& tensor) {
  tensor
      .def("__getitem__",
           [](const Variable& self, py::handle key) { return autograd::view(self, indexer(key)); })
      .def("select", view_by(&Tensor::select), "dim"_a, "index"_a,
           "A view of one position along a dimension, which it drops.")
      .def("narrow", view_by(&Tensor::narrow), "dim"_a, "start"_a, "length"_a,
           "A view of a range along a dimension.")
      .def("transpose", view_by(&Tensor::transpose), "dim0"_a, "dim1"_a,
           "A view with two dimensions swapped.")
      .def("diagonal", view_by(&Tensor::diagonal), "offset"_a = 0, "dim1"_a = 0, "dim2"_a = 1,
           "A view of a diagonal, as the last dimension.")
      .def("unsqueeze", rearranged_by("unsqueeze", &Tensor::unsqueeze), "dim"_a,
           "A view with a new dimension of size 1.")
      .def("flatten", rearranged_by("flatten", &Tensor::flatten), "start_dim"_a = 0,
           "end_dim"_a = -1, kWithoutGil,
           "Merges a range of dimensions, in a view where that is possible.")
      .def("clone", rearranged_by("clone", &Tensor::clone), kWithoutGil,
           "A copy with a storage of its own.")
      .def("_contiguous", rearranged_by("contiguous", &Tensor::contiguous), kWithoutGil)
      .def("_reshape", rearranged_by("reshape", &Tensor::reshape), kWithoutGil)
      .def("_to", rearranged_by<Device, DType, bool>("to", &Tensor::to), kWithoutGil)
      .def("_view", rearranged_by<const Dims&>("view", &Tensor::view))
      .def("_squeeze", rearranged_by<const Dims&>("squeeze", &Tensor::squeeze))
      .def("_permute", view_by(&Tensor::permute))
      .def("_expand", &autograd::expand)
      .def("_split", split_by(&Tensor::split))
      .def("_split_with_sizes", split_by(&Tensor::split_with_sizes))
      .def("_chunk", split_by(&Tensor::chunk))
      .def("_view_as_dtype",
           [](const Variable& self, DType dtype) {
             return autograd::without_gradient("view(dtype)", self, self.value().view(dtype));
           })
      .def("_as_strided", [](const Variable& self, const Dims& sizes, const Dims& strides,
                             std::optional<std::int64_t> offset) {
        return autograd::without_gradient("as_strided", self,
                                          self.value().as_strided(sizes, strides, offset));
      });
}

void bind_writes(py::class_<Variable>& tensor) {
  tensor
      .def(
          "zero_", [](const py::object& self) { return write(self, whole, Scalar(0)); },
          "Sets this view's elements to zero.")
      .def("fill_", &fill, "value"_a, "Sets this view's elements to a value.")
      .def(
          "copy_",
          [](const py::object& self, py::handle source, bool non_blocking) {
            return write(self, whole, input_from(source), non_blocking);
          },
          "src"_a, "non_blocking"_a = false,
          "Copies from a tensor on any device, broadcasting and casting it.")
      .def("_assign", [](const py::object& self, py::handle key, py::handle source) {
        write(self, indexer(key), input_from(source));
      });
}

void bind_factories(py::module_& module) {
  module.def("view_storage", [](const Storage& storage, DType dtype, Dims sizes, Dims strides,
                                std::int64_t offset) {
    return Variable(Tensor(storage, dtype, Layout(std::move(sizes), std::move(strides), offset)));
  });
  module.def("extent", [](Dims sizes, Dims strides, std::int64_t offset) {
    return Layout(std::move(sizes), std::move(strides), offset).extent();
  });
  for (const auto& [name, make] : {std::pair("empty", &empty),
                                   {"zeros", &zeros},
                                   {"rand", &tensorsmith::rand},
                                   {"randn", &randn}}) {
    module.def(
        name,
        [make = make](const Dims& sizes, DType dtype, Device device) {
          return Variable(make(sizes, dtype, device));
        },
        kWithoutGil);
  }
  module.def(
      "full",
      [](const Dims& sizes, const Scalar& value, DType dtype, Device device) {
        return Variable(full(sizes, value, dtype, device));
      },
      kWithoutGil);
  module.def(
      "arange",
      [](const Scalar& start, const Scalar& end, const Scalar& step, DType dtype, Device device) {
        return Variable(arange(start, end, step, dtype, device));
      },
      kWithoutGil);
  module.def("manual_seed", &manual_seed);
  module.def("from_numbers", [](const py::list& numbers, DType dtype) {
    std::string bytes;
    for (const py::handle number : numbers) {
      const detail::ElementBytes element = detail::encode("tensor", number.cast<Scalar>(), dtype);
      bytes.append(reinterpret_cast<const char*>(element.data()), itemsize(dtype));
    }
    return Variable(from_host(bytes.data(), {static_cast<std::int64_t>(numbers.size())}, dtype));
  });
  module.def("from_bytes", [](std::string_view bytes) {
    return from_host(bytes.data(), {std::ssize(bytes)}, DType::UInt8).storage();
  });
}

}  // namespace

std::vector<Index> indices_from(py::handle key) {
  std::vector<Index> indices;
  if (PyTuple_Check(key.ptr())) {
    for (const py::handle item : key) indices.push_back(parse_index(item));
  } else {
    indices.push_back(parse_index(key));
  }
  return indices;
}

void bind_tensor(py::module_& module) {
  bind_storage(module);
  py::class_<Variable> tensor(module, "TensorBase", py::dynamic_attr());
  bind_state(tensor);
  bind_views(tensor);
  bind_writes(tensor);
  bind_factories(module);
}

}  // namespace tensorsmith::python
