// Ctrl-C ends the command at once, except during work that has files to remove first.
#pragma once

#include <array>
#include <csignal>

namespace engram::cli {

/// While one lives, SIGINT, SIGTERM and SIGHUP only set interrupted(). A second one kills.
class Interruptible {
 public:
  Interruptible();
  Interruptible(const Interruptible&) = delete;
  Interruptible& operator=(const Interruptible&) = delete;
  ~Interruptible();

 private:
  static constexpr std::array kSignals = {SIGINT, SIGTERM, SIGHUP};
  std::array<struct sigaction, kSignals.size()> previous_{};
};

bool interrupted();

/// Dies of the signal that was put off, if any, so that a calling shell stops too.
void finish_interrupt();

}  // namespace engram::cli
