// The quantizers' bindings.
#pragma once

#include <nanobind/nanobind.h>

namespace trunkline {

void bind_quantize(nanobind::module_& module);

}  // namespace trunkline
