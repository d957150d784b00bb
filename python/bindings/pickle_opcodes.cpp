// The pickle opcodes that every tensor uses, which cost too much in Python. The rest, and all that
// gives a name a meaning, are in _io/unpickler.py.
#include "casters.h"

#include <cstring>

namespace tensorsmith::python {
namespace {

enum class Opcode : std::uint8_t {
  Mark = '(',
  EmptyTuple = ')',
  BinInt = 'J',
  BinInt1 = 'K',
  BinInt2 = 'M',
  None = 'N',
  BinPersId = 'Q',
  Reduce = 'R',
  BinUnicode = 'X',
  BinGet = 'h',
  LongBinGet = 'j',
  BinPut = 'q',
  LongBinPut = 'r',
  Tuple = 't',
  Tuple1 = 0x85,
  Tuple2 = 0x86,
  Tuple3 = 0x87,
  NewTrue = 0x88,
  NewFalse = 0x89,
  ShortBinUnicode = 0x8c,
  Memoize = 0x94,
};

py::object owned(PyObject* result) {
  if (result == nullptr) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(result);
}

class PickleMachine {
 public:
  PickleMachine(std::string_view data, py::list stack, py::list marks, py::dict memo)
      : data_(data), stack_(std::move(stack)), marks_(std::move(marks)), memo_(std::move(memo)) {}

  /// Returns the position of the first opcode that is not one of these, or the end of the data if
  /// that comes first.
  std::size_t run(std::size_t position, py::handle reduce, py::handle persistent_load) {
    try {
      for (next_ = position;; position = next_) {
        if (!step(static_cast<Opcode>(number<std::uint8_t>()), reduce, persistent_load)) {
          return position;
        }
      }
    } catch (const Ended&) {
      return data_.size();
    }
  }

 private:
  struct Ended : std::exception {};

  bool step(Opcode opcode, py::handle reduce, py::handle persistent_load) {
    switch (opcode) {
      case Opcode::None: stack_.append(py::none()); break;
      case Opcode::NewTrue: stack_.append(true); break;
      case Opcode::NewFalse: stack_.append(false); break;
      case Opcode::BinInt: stack_.append(number<std::int32_t>()); break;
      case Opcode::BinInt1: stack_.append(number<std::uint8_t>()); break;
      case Opcode::BinInt2: stack_.append(number<std::uint16_t>()); break;
      case Opcode::BinUnicode: push_text(number<std::uint32_t>()); break;
      case Opcode::ShortBinUnicode: push_text(number<std::uint8_t>()); break;
      case Opcode::Mark: marks_.append(stack_.size()); break;
      case Opcode::EmptyTuple: push_tuple(0); break;
      case Opcode::Tuple1: push_tuple(1); break;
      case Opcode::Tuple2: push_tuple(2); break;
      case Opcode::Tuple3: push_tuple(3); break;
      case Opcode::Tuple: push_tuple(stack_.size() - pop(marks_).cast<std::size_t>()); break;
      case Opcode::BinGet: recall(number<std::uint8_t>()); break;
      case Opcode::LongBinGet: recall(number<std::uint32_t>()); break;
      case Opcode::BinPut: remember(number<std::uint8_t>()); break;
      case Opcode::LongBinPut: remember(number<std::uint32_t>()); break;
      case Opcode::Memoize: remember(memo_.size()); break;
      case Opcode::BinPersId: stack_.append(persistent_load(pop(stack_))); break;
      case Opcode::Reduce: {
        const py::object arguments = pop(stack_);
        stack_.append(reduce(pop(stack_), arguments));
        break;
      }
      default: return false;
    }
    return true;
  }

  std::string_view take(std::size_t size) {
    if (next_ > data_.size() || size > data_.size() - next_) throw Ended();
    next_ += size;
    return data_.substr(next_ - size, size);
  }

  template <typename Number>
  Number number() {
    const std::string_view bytes = take(sizeof(Number));
    Number value = 0;
    std::memcpy(&value, bytes.data(), bytes.size());
    return value;
  }

  // Where the last `count` items of a list begin.
  static Py_ssize_t start_of_last(const py::list& items, std::size_t count) {
    if (count > items.size()) throw py::index_error("an opcode lacks its operands");
    return static_cast<Py_ssize_t>(items.size() - count);
  }

  static void drop_from(const py::list& items, Py_ssize_t start) {
    if (PyList_SetSlice(items.ptr(), start, PY_SSIZE_T_MAX, nullptr) != 0) {
      throw py::error_already_set();
    }
  }

  static py::object pop(const py::list& items) {
    const Py_ssize_t last = start_of_last(items, 1);
    py::object item = items[last];
    drop_from(items, last);
    return item;
  }

  void push_text(std::size_t size) {
    const std::string_view utf8 = take(size);
    // NOLINTNEXTLINE(bugprone-suspicious-stringview-data-usage): the length is passed
    stack_.append(owned(PyUnicode_DecodeUTF8(utf8.data(), std::ssize(utf8), "surrogatepass")));
  }

  void push_tuple(std::size_t size) {
    const Py_ssize_t start = start_of_last(stack_, size);
    const py::tuple made(size);
    for (std::size_t i = 0; i < size; ++i) made[i] = stack_[start + i];
    drop_from(stack_, start);
    stack_.append(made);
  }

  void remember(std::size_t key) { memo_[py::int_(key)] = stack_[start_of_last(stack_, 1)]; }
  void recall(std::size_t key) { stack_.append(memo_[py::int_(key)]); }

  std::string_view data_;
  py::list stack_;
  py::list marks_;
  py::dict memo_;
  std::size_t next_ = 0;
};

}  // namespace

void bind_pickle_opcodes(py::module_& module) {
  module.def("run_common_opcodes",
             [](const py::bytes& data, std::size_t position, py::list stack, py::list marks,
                py::dict memo, py::handle reduce, py::handle persistent_load) {
               return PickleMachine(std::string_view(data), std::move(stack), std::move(marks),
                                    std::move(memo))
                   .run(position, reduce, persistent_load);
             });
}

}  // namespace tensorsmith::python
