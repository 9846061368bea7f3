#include "isa.h"

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__) && defined(__linux__)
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
RBLN_DECLARE(avxvnni)
RBLN_DECLARE(avx512bw)
RBLN_DECLARE(avx512)
RBLN_DECLARE(avx512bf16)
RBLN_DECLARE(neon)

#if defined(RBLN_AVX_VNNI) && !defined(RBLN_EMULATED)
static bool has_avx_vnni() {
#ifdef RBLN_EVEX_VNNI
  return __builtin_cpu_supports("avx512vnni") && __builtin_cpu_supports("avx512vl");
#else
  // Older compilers' __builtin_cpu_supports does not know it. In a virtual machine, cpuid is slow.
  static const bool found = [] {
    unsigned eax, ebx, ecx, edx;
    return __get_cpuid_count(7, 1, &eax, &ebx, &ecx, &edx) && (eax >> 4 & 1);
  }();
  return found;
#endif
}
#endif

std::vector<Isa> supported_isas() {
  std::vector<Isa> isas;
#if defined(RBLN_EMULATED)
  isas = {{"avx512bf16", &avx512bf16::kernels},
          {"avx512", &avx512::kernels},
          {"avx512bw", &avx512bw::kernels}};
#elif defined(__x86_64__)
  if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
      __builtin_cpu_supports("avx512vl")) {
    if (__builtin_cpu_supports("avx512vnni")) {
      if (__builtin_cpu_supports("avx512bf16"))
        isas.push_back({"avx512bf16", &avx512bf16::kernels});
      isas.push_back({"avx512", &avx512::kernels});
    }
    isas.push_back({"avx512bw", &avx512bw::kernels});
  }
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
#ifdef RBLN_AVX_VNNI
    if (has_avx_vnni()) isas.push_back({"avxvnni", &avxvnni::kernels});
#endif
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
