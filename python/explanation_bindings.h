#pragma once

#include <dtr/explanation.h>
#include <torch/csrc/utils/pybind.h>

// Adds to the module what torch_dtr/_explanation.py and _attribution.py need.
void bind_explanations(py::module_& module);

// Keeps a refusal's explanation until its Python exception is made. Needs no GIL.
void keep_for_exception(const std::string& message, dtr::Explanation explanation);
