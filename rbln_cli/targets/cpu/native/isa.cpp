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
  std::vector<Isa> isas;
#if defined(RBLN_EMULATED)
  return {{"avx512bf16", &avx512bf16::kernels}, {"avx512", &avx512::kernels}};
#elif defined(__x86_64__)
  if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
      __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512vnni")) {
    if (__builtin_cpu_supports("avx512bf16")) isas.push_back({"avx512bf16", &avx512bf16::kernels});
    isas.push_back({"avx512", &avx512::kernels});
  }
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    isas.push_back({"avx2", &avx2::kernels});
  }
#elif defined(__aarch64__) && defined(__linux__)
  if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) isas.push_back({"neon", &neon::kernels});
#elif defined(__aarch64__) && defined(__APPLE__)
  isas.push_back({"neon", &neon::kernels});
#endif
  isas.push_back({"plain", &plain::kernels});
  return isas;
}

}  // namespace rbln
