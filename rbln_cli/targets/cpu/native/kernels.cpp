// The kernels, built once for each instruction set: RBLN_ISA names it and RBLN_SIMD is its header.
//
// Everything here has internal linkage and uses no standard container, so the linker can never
// hand code built for one instruction set to a caller built for another.
#include "kernels.h"

#include "kernels/attention.h"
#include "kernels/bandwidth.h"
#include "kernels/embed.h"
#include "kernels/group_norm.h"
#include "kernels/int16_attention.h"
#include "kernels/linear.h"
#include "kernels/recurrent.h"
#include "kernels/rowwise.h"

namespace rbln::RBLN_ISA {

extern const Kernels kernels = {
    linear,     attention,    int16_attention,    norm,        rotary,    activate_rows,
    unpack_row, read_through, causal_convolution, gated_delta, group_norm};

}  // namespace rbln::RBLN_ISA
