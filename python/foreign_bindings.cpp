#include "foreign_bindings.h"

#include <torch/csrc/Exceptions.h>
#include <torch/csrc/autograd/python_variable.h>

#include "api/foreign.h"

namespace {

using dtr::internal::ForeignKernel;

// A Python function with its arguments, from which the tensors have been taken out.
class PythonCall {
 public:
  // Appends the tensors among `arguments` to `writes` if their position is `written`, else `reads`.
  PythonCall(py::object function, const py::tuple& arguments, const std::vector<int>& written,
             std::vector<at::Tensor>& reads, std::vector<at::Tensor>& writes)
      : function_(std::move(function)), others_(py::list(arguments)) {
    for (int position = 0; std::cmp_less(position, arguments.size()); ++position) {
      PyObject* argument = arguments[position].ptr();
      if (!THPVariable_Check(argument)) continue;
      const bool is_written = std::ranges::find(written, position) != written.end();
      (is_written ? writes : reads).push_back(THPVariable_Unpack(argument));
      (is_written ? write_positions_ : read_positions_).push_back(position);
      others_[py::int_(position)] = py::none();
    }
  }
  PythonCall(const PythonCall&) = delete;
  PythonCall& operator=(const PythonCall&) = delete;

  ~PythonCall() {
    PyObject* function = function_.release().ptr();
    PyObject* others = others_.release().ptr();
    if (Py_IsInitialized() == 0) return;
    const PyGILState_STATE state = PyGILState_Ensure();
    Py_DECREF(function);
    Py_DECREF(others);
    PyGILState_Release(state);
  }

  std::vector<at::Tensor> run(ForeignKernel::Tensors reads, ForeignKernel::Tensors writes) const {
    const py::gil_scoped_acquire gil;
    const auto arguments = py::reinterpret_steal<py::list>(PySequence_List(others_.ptr()));
    for (std::size_t i = 0; i < reads.size(); ++i) arguments[read_positions_[i]] = reads[i];
    for (std::size_t i = 0; i < writes.size(); ++i) arguments[write_positions_[i]] = writes[i];
    const py::object results = function_(*arguments);
    return results.is_none() ? std::vector<at::Tensor>() : results.cast<std::vector<at::Tensor>>();
  }

 private:
  py::object function_;
  py::object others_;
  std::vector<int> read_positions_;
  std::vector<int> write_positions_;
};

std::vector<at::Tensor> launch_kernel(const ForeignKernel& kernel, py::object function,
                                      const py::tuple& arguments, const std::vector<int>& written) {
  std::vector<at::Tensor> reads;
  std::vector<at::Tensor> writes;
  auto call = std::make_shared<PythonCall>(std::move(function), arguments, written, reads, writes);
  const auto body = [call](auto reads_now, auto writes_now) {
    return call->run(reads_now, writes_now);
  };
  const py::gil_scoped_release released;
  return kernel.launch(body, reads, writes);
}

}  // namespace

void bind_foreign_kernels(py::module_& module) {
  namespace internal = dtr::internal;
  py::class_<ForeignKernel>(module, "ForeignKernel")
      .def(py::init([](std::string name, std::int64_t identity, bool returns_tensors, bool may_draw,
                       bool is_reproducible) {
             return ForeignKernel({std::move(name), static_cast<std::uint64_t>(identity),
                                   returns_tensors, may_draw, is_reproducible});
           }),
           py::arg("name"), py::arg("identity"), py::kw_only(), py::arg("returns_tensors") = false,
           py::arg("may_draw") = false, py::arg("is_reproducible") = true)
      // The wrapper turns C++ warnings into Python's, as PyTorch's own functions do.
      .def("launch", torch::wrap_pybind_function(launch_kernel));
  module.def("is_intercepting", &internal::is_intercepting);
  module.def("make_blank", torch::wrap_pybind_function_no_gil(internal::make_blank));
  module.def("reinterpret", &internal::reinterpret, py::arg("tensor"), py::arg("sizes"),
             py::arg("strides"), py::arg("further_offset") = 0);
  module.def("is_aligned", &internal::is_aligned);
  module.def("storage_number", &internal::storage_number);
  module.def("storage_bytes", &internal::storage_bytes);
  module.def("after_unseen_write", &internal::after_unseen_write);
  module.def("borrow", &internal::borrow);
  module.def("with_own_memory", &internal::with_own_memory);
}
