#include "isa.h"

namespace rbln {

namespace plain {
extern const Kernels kernels;
}
namespace avx2 {
extern const Kernels kernels;
}
namespace avx512 {
extern const Kernels kernels;
}

std::vector<Isa> supported_isas() {
  std::vector<Isa> found;
#if defined(__x86_64__)
#ifdef RBLN_EMULATED
  return {{"avx512", &avx512::kernels}};
#endif
  if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
      __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512vnni")) {
    found.push_back({"avx512", &avx512::kernels});
  }
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    found.push_back({"avx2", &avx2::kernels});
  }
#endif
  found.push_back({"plain", &plain::kernels});
  return found;
}

}  // namespace rbln
