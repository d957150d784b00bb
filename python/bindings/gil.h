#pragma once

#include <pybind11/pybind11.h>
#include <unistd.h>

#include <memory>

namespace tensorsmith::python {

/// Python before 3.14 ends a thread that asks for the GIL during shutdown by unwinding its stack,
/// which C++ frames do not survive. Such a thread sleeps instead, until the process exits. Any
/// Python code may ask for the GIL. `enter` throws nothing, and has nothing to destroy.
template <typename Enter>
void enter_or_sleep(const Enter& enter) noexcept {
  try {
    enter();
  } catch (...) {
    for (;;) pause();
  }
}

/// Calls a Python function, with the GIL held, in a way that is safe on a daemon thread.
template <typename... Args>
pybind11::object call_python(pybind11::handle function, Args&&... args) {
  const pybind11::tuple packed = pybind11::make_tuple(std::forward<Args>(args)...);
  PyObject* result = nullptr;
  enter_or_sleep([&] { result = PyObject_CallObject(function.ptr(), packed.ptr()); });
  if (result == nullptr) throw pybind11::error_already_set();
  return pybind11::reinterpret_steal<pybind11::object>(result);
}

class WithoutGil {
 public:
  WithoutGil() : state_(PyEval_SaveThread()) {}
  ~WithoutGil() {
    enter_or_sleep([&] { PyEval_RestoreThread(state_); });
  }
  WithoutGil(const WithoutGil&) = delete;
  WithoutGil& operator=(const WithoutGil&) = delete;

 private:
  PyThreadState* state_;
};

class WithGil {
 public:
  WithGil() {
    enter_or_sleep([&] { state_ = PyGILState_Ensure(); });
  }
  ~WithGil() { PyGILState_Release(state_); }
  WithGil(const WithGil&) = delete;
  WithGil& operator=(const WithGil&) = delete;

 private:
  PyGILState_STATE state_{};
};

inline constexpr pybind11::call_guard<WithoutGil> kWithoutGil;

/// A reference to a Python object that any thread may drop.
inline std::shared_ptr<PyObject> keep_alive(pybind11::handle object) {
  return {object.inc_ref().ptr(), [](PyObject* kept) {
            if (Py_IsInitialized() == 0) return;
            const WithGil gil;
            enter_or_sleep([&] { Py_DECREF(kept); });
          }};
}

}  // namespace tensorsmith::python
