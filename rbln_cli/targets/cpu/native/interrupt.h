// The watchdog thread of cli/common/interrupt.py. It is C++ because a stuck call may hold the GIL.
#pragma once

#include <unistd.h>

#include <cerrno>
#include <chrono>
#include <csignal>
#include <string>
#include <thread>

namespace rbln {

// Waits for SIGINT's number on the file descriptor `signals`, to which Python writes each signal's.
// If the process is still there `seconds` later, writes `message` to stderr and exits.
inline void exit_after_interrupt(int signals, double seconds, std::string message) {
  std::thread([=] {
    for (char number = 0; number != SIGINT;) {
      if (read(signals, &number, 1) != 1 && errno != EINTR) return;
    }
    std::this_thread::sleep_for(std::chrono::duration<double>(seconds));
    [[maybe_unused]] const auto written = write(STDERR_FILENO, message.data(), message.size());
    _exit(128 + SIGINT);
  }).detach();
}

}  // namespace rbln
