// Runs work in a child process, and decides the fate of each system call that it makes, through
// seccomp. Calls that the C and C++ libraries make are seen too.
#pragma once

#include <linux/seccomp.h>

#include <functional>

/// What a `Judge` returns, if not an errno for the call to fail with.
inline constexpr int kProceed = 0;
inline constexpr int kKill = -1;
inline constexpr int kSucceed = -2;  ///< without doing anything
/// Given how many calls came before, and this one.
using Judge = std::function<int(int index, const seccomp_data& call)>;

enum class Ending { Returned, Warned, Threw, Killed };

struct Outcome {
  Ending ending;
  int calls;
};

/// The work warns by writing to std::clog.
Outcome supervise(const std::function<void()>& work, const Judge& judge);
