// Compiled once for each instruction set, with VARIANT as its name.
#include "attention_few.h"
#include "attention_many.h"
#include "matmul.h"
#include "peaks.h"
#include "recurrent.h"
#include "rowwise.h"
#include "sample.h"

namespace trunkline {
namespace {

template <int Dim, class T> void attend_as(const Attention& job, const AttentionTask& task, T*) {
  const TaskView<T, Dim> view{job, task};
  if (FewQueries<T, Dim>::suits(view)) {
    FewQueries<T, Dim>(view).run();
  } else {
    ManyQueries<T, Dim>(view).run();
  }
}

void attend(const Attention& job, const AttentionTask& task) {
  // The usual heads get code of their own, in the default dtype only: each copy takes seconds to compile.
  Bfloat16* const usual = nullptr;
  if (job.pool.dtype == Dtype::bfloat16 && job.heads.dim == 64) return attend_as<64>(job, task, usual);
  if (job.pool.dtype == Dtype::bfloat16 && job.heads.dim == 128) return attend_as<128>(job, task, usual);
  if (job.pool.dtype == Dtype::bfloat16 && job.heads.dim == 256) return attend_as<256>(job, task, usual);
  with_type(job.pool.dtype, [&](auto* type) { attend_as<0>(job, task, type); });
}

}  // namespace

#define QUOTE(name) #name
#define NAME_OF(name) QUOTE(name)

const Variant VARIANT = {
    NAME_OF(VARIANT), packed_bytes, streams, pack, embed, linear, rms_norm, rotate_and_store, attend, merge, gate,
    convolve, delta_rule, sample, multiply_in_cache, read_memory,
};

}  // namespace trunkline
