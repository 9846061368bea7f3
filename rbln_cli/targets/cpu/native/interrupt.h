// The thread behind cli/interrupt.py. It is native because a stuck call may be holding the GIL.
#pragma once

#include <unistd.h>

#include <cerrno>
#include <chrono>
#include <csignal>
#include <string>
#include <thread>

namespace rbln {

// Python writes each signal's number to `signals`. `farewell` goes to stderr.
inline void exit_after_interrupt(int signals, double seconds, std::string farewell) {
  std::thread([=] {
    for (char number = 0; number != SIGINT;) {
      if (read(signals, &number, 1) != 1 && errno != EINTR) return;
    }
    std::this_thread::sleep_for(std::chrono::duration<double>(seconds));
    [[maybe_unused]] const auto written = write(STDERR_FILENO, farewell.data(), farewell.size());
    _exit(128 + SIGINT);
  }).detach();
}

}  // namespace rbln
