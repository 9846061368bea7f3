// Which builds of the kernels this processor can run.
#pragma once

#include <string>
#include <utility>
#include <vector>

#include "kernels.h"

namespace rbln {

struct Isa {
  std::string name;
  const Kernels* kernels;
};

// Fastest first; the last is always "plain".
std::vector<Isa> supported_isas();

// A small problem's name, and the kernels' results for it (probe.cpp).
using Probe = std::pair<std::string, std::vector<float>>;
std::vector<Probe> probe_kernels(const Kernels& kernels);

}  // namespace rbln
