// Which builds of the kernels this processor can run.
#pragma once

#include <string>
#include <vector>

#include "kernels.h"

namespace rbln {

struct Isa {
  std::string name;
  const Kernels* kernels;
};

// Fastest first; the last is always "plain".
std::vector<Isa> supported_isas();

}  // namespace rbln
