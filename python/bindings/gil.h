#pragma once

#include <pybind11/pybind11.h>
#include <unistd.h>

#include <memory>

namespace tensorsmith::python {

/// Python before 3.14 ends a thread that asks for the GIL during shutdown by unwinding its stack,
/// which C++ frames do not survive. Such a thread sleeps instead, until the process exits.
template <typename Acquire>
void acquire_or_sleep(const Acquire& acquire) noexcept {
  try {
    acquire();
  } catch (...) {
    for (;;) pause();
  }
}

class WithoutGil {
 public:
  WithoutGil() : state_(PyEval_SaveThread()) {}
  ~WithoutGil() {
    acquire_or_sleep([&] { PyEval_RestoreThread(state_); });
  }
  WithoutGil(const WithoutGil&) = delete;
  WithoutGil& operator=(const WithoutGil&) = delete;

 private:
  PyThreadState* state_;
};

class WithGil {
 public:
  WithGil() {
    acquire_or_sleep([&] { state_ = PyGILState_Ensure(); });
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
            Py_DECREF(kept);
          }};
}

}  // namespace tensorsmith::python
