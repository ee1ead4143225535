// Python runs its signal handlers only between bytecodes, so it cannot end a wait in the engine.

#include <csignal>

#include "conversions.h"

namespace overspill::python {
namespace {

void (*python_handler)(int) = nullptr;

void on_ctrl_c(int number) {
  interrupt();
  python_handler(number);
}

/// Each call of `signal.signal` undoes this. A handler of another library's is left alone, since
/// that one may call ours.
void share_ctrl_c() {
  struct sigaction action {};
  if (sigaction(SIGINT, nullptr, &action) != 0 || (action.sa_flags & SA_SIGINFO) != 0 ||
      action.sa_handler == SIG_DFL || action.sa_handler == SIG_IGN) {
    return;
  }
  if (python_handler == nullptr) python_handler = action.sa_handler;
  if (action.sa_handler != python_handler) return;
  action.sa_handler = on_ctrl_c;
  sigaction(SIGINT, &action, nullptr);
}

void raise_keyboard_interrupt(const std::exception_ptr& failure, void*) {
  try {
    std::rethrow_exception(failure);
  } catch (const InterruptedError&) {
    // Later calls, and other threads than the main one, get an ordinary error.
    if (PyErr_CheckSignals() == 0) throw;
  }
}

}  // namespace

void bind_ctrl_c(nb::module_& m) {
  m.def("share_ctrl_c", share_ctrl_c);
  nb::register_exception_translator(raise_keyboard_interrupt);
}

}  // namespace overspill::python
