// Compiled once for each instruction set, with VARIANT as its name.
#include "attention/attention.h"
#include "matmul/formats.h"
#include "peaks.h"
#include "recurrent/convolution.h"
#include "recurrent/delta.h"
#include "recurrent/mamba.h"
#include "rowwise.h"
#include "sample.h"

namespace trunkline {

#define QUOTE(name) #name
#define NAME_OF(name) QUOTE(name)

const Variant VARIANT = {
    NAME_OF(VARIANT), kFormats, rms_norm, rotate_and_store, rotate_heads, store_keys, attend, merge, gate, activate,
    add, soft_cap, convolve, delta_rule, mamba_scan, sample, multiply_in_cache, read_memory,
};

}  // namespace trunkline
