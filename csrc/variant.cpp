// Compiled once for each instruction set, with VARIANT as its name.
#include "attention_few.h"
#include "attention_many.h"
#include "matmul.h"
#include "rowwise.h"
#include "sample.h"

namespace trunkline {
namespace {

template <class T> void attend_as(const Attention& job, const AttentionTask& task, T*) {
  const TaskView<T> view{job, task};
  if (FewQueries<T>::suits(view)) {
    FewQueries<T>(view).run();
  } else {
    ManyQueries<T>(view).run();
  }
}

void attend(const Attention& job, const AttentionTask& task) {
  with_type(job.pool.dtype, [&](auto* type) { attend_as(job, task, type); });
}

}  // namespace

#define QUOTE(name) #name
#define NAME_OF(name) QUOTE(name)

const Variant VARIANT = {
    NAME_OF(VARIANT), columns, packed_bytes, pack, embed, linear, rms_norm, rotate_and_store, attend, merge, sample,
};

}  // namespace trunkline
