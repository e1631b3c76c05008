#include "system/progress.hpp"

#include <fmt/core.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>

namespace engram::cli {
namespace {

constexpr const char* kClearLine = "\r\x1b[K";
constexpr int kBarWidth = 24;

std::string time_left(double seconds) {
  if (seconds < 120) return fmt::format(", {:.0f} s left", seconds);
  if (seconds < 7200) return fmt::format(", {:.0f} min left", seconds / 60);
  return fmt::format(", {:.1f} h left", seconds / 3600);
}

}  // namespace

Progress::Progress(std::string task) : task_(std::move(task)) {}

Progress::~Progress() {
  if (shown_) fputs(kClearLine, stderr);
}

int Progress::report(void* user, int64_t done, int64_t total) {
  static_cast<Progress*>(user)->show(done, total);
  return interrupted() ? 1 : 0;
}

void Progress::show(int64_t done, int64_t total) {
  const auto now = Clock::now();
  if (now < next_ || total <= 0 || isatty(STDERR_FILENO) == 0) return;
  next_ = now + std::chrono::milliseconds(100);
  shown_ = true;

  const double share = std::clamp(static_cast<double>(done) / total, 0.0, 1.0);
  const double seconds = std::chrono::duration<double>(now - start_).count();
  const std::string left = seconds > 1 && done > 0 ? time_left(seconds / share - seconds) : "";
  const std::string line =
      fmt::format("{}{} [{:<{}}] {:3.0f}%{}", kClearLine, task_,
                  std::string(share * kBarWidth, '#'), kBarWidth, 100 * share, left);
  fputs(line.c_str(), stderr);
}

}  // namespace engram::cli
