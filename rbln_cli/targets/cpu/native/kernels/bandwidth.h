// Reads memory as fast as the threads can, to measure the bandwidth that bounds decoding.
#pragma once

#include "tile.h"

namespace rbln {
namespace {

// A core keeps more requests in flight over several streams than over one.
constexpr int kProbeStreams = 4;

void read_through(const uint8_t* memory, size_t bytes, ThreadPool& pool) {
  const size_t length = bytes / (pool.threads() * kProbeStreams) / 64 * 64;
  pool.run(pool.threads(), [&](int task, void* local) {
    const uint8_t* start = memory + task * kProbeStreams * length;
    I checksum = {};
    for (size_t line = 0; line < length; line += 64) {
      RBLN_UNROLL for (int stream = 0; stream < kProbeStreams; ++stream) {
        checksum ^= read<I>(start + stream * length + line);
      }
    }
    std::memcpy(local, &checksum, sizeof checksum);
  });
}

}  // namespace
}  // namespace rbln
