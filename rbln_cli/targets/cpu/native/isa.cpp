#include "isa.h"

#if defined(__aarch64__) && defined(__linux__)
#include <asm/hwcap.h>
#include <sys/auxv.h>
#endif

#define RBLN_DECLARE(isa)       \
  namespace isa {               \
  extern const Kernels kernels; \
  }

namespace rbln {

RBLN_DECLARE(plain)
RBLN_DECLARE(avx2)
RBLN_DECLARE(avx512)
RBLN_DECLARE(avx512bf16)
RBLN_DECLARE(neon)

std::vector<Isa> supported_isas() {
  std::vector<Isa> found;
#if defined(RBLN_EMULATED)
  return {{"avx512bf16", &avx512bf16::kernels}, {"avx512", &avx512::kernels}};
#elif defined(__x86_64__)
  if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
      __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512vnni")) {
    if (__builtin_cpu_supports("avx512bf16")) found.push_back({"avx512bf16", &avx512bf16::kernels});
    found.push_back({"avx512", &avx512::kernels});
  }
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    found.push_back({"avx2", &avx2::kernels});
  }
#elif defined(__aarch64__) && defined(__linux__)
  if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) found.push_back({"neon", &neon::kernels});
#elif defined(__aarch64__) && defined(__APPLE__)
  found.push_back({"neon", &neon::kernels});
#endif
  found.push_back({"plain", &plain::kernels});
  return found;
}

}  // namespace rbln
