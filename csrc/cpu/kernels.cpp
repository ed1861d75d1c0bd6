// Compiled once per instruction set, with IMR_ISA naming the namespace.
#include "deep_thinking.h"
#include "distances.h"
#include "eqr.h"
#include "weight_gradient.h"

namespace imr::cpu::IMR_ISA {

const Kernels kernels = {pack_filter, conv,    weight_gradient, run_dt,           eqr_floats,
                         pack_eqr,    run_eqr, fill_normal,     measure_distances};

}  // namespace imr::cpu::IMR_ISA
