#include "supervisor.h"

#include <linux/filter.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <csignal>
#include <iostream>
#include <sstream>
#include <stdexcept>
#include <thread>

namespace {

constexpr int kNotYet = -2;

// For this thread, and those that it starts.
int report_every_call() {
  sock_filter notify = BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_USER_NOTIF);
  const sock_fprog program{1, &notify};
  prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0);
  return static_cast<int>(
      syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER, SECCOMP_FILTER_FLAG_NEW_LISTENER, &program));
}

Ending run(const std::function<void()>& work) {
  const std::ostringstream warnings;
  std::clog.rdbuf(warnings.rdbuf());
  try {
    work();
  } catch (const std::exception&) {
    return Ending::Threw;
  }
  return warnings.view().empty() ? Ending::Returned : Ending::Warned;
}

[[noreturn]] void be_child(const std::function<void()>& work, const Judge& judge, int& calls) {
  std::atomic<int> listener = kNotYet;
  std::thread([&] {
    listener = report_every_call();
    _exit(listener < 0 ? -1 : static_cast<int>(run(work)));
  }).detach();
  while (listener == kNotYet) std::this_thread::sleep_for(std::chrono::microseconds(50));
  for (;;) {
    seccomp_notif call{};
    if (ioctl(listener, SECCOMP_IOCTL_NOTIF_RECV, &call) != 0) continue;
    const int fate = call.data.nr == SYS_exit_group ? kProceed : judge(calls++, call.data);
    if (fate == kKill) raise(SIGKILL);
    seccomp_notif_resp answer{call.id, 0, -std::max(fate, 0), 0};
    if (fate == kProceed) answer.flags = SECCOMP_USER_NOTIF_FLAG_CONTINUE;
    ioctl(listener, SECCOMP_IOCTL_NOTIF_SEND, &answer);
  }
}

}  // namespace

Outcome supervise(const std::function<void()>& work, const Judge& judge) {
  static int& calls = *static_cast<int*>(
      mmap(nullptr, sizeof(int), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0));
  calls = 0;
  const pid_t child = fork();
  if (child == 0) be_child(work, judge, calls);
  int status = 0;
  waitpid(child, &status, 0);
  if (WIFSIGNALED(status) && WTERMSIG(status) == SIGKILL) return {Ending::Killed, calls};
  if (WIFEXITED(status) && WEXITSTATUS(status) < static_cast<int>(Ending::Killed)) {
    return {static_cast<Ending>(WEXITSTATUS(status)), calls};
  }
  throw std::runtime_error("the child crashed, or this kernel lacks seccomp's notifications");
}
