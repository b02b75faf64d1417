#pragma once

#include <torch/csrc/utils/pybind.h>

// Adds to the module what torch_dtr/_kernels needs; see Note [Foreign kernels].
void bind_foreign_kernels(py::module_& module);
