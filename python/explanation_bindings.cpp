#include "explanation_bindings.h"

#include <array>
#include <deque>
#include <mutex>

#include "api/explanations.h"

namespace {

using dtr::Explanation;

// torch makes the exception from a type and a message alone, so the message is the key.
struct Refusals {
  static constexpr std::size_t kMost = 8;

  std::mutex mutex;
  std::deque<std::pair<std::string, Explanation>> latest;  // The newest first.
};

Refusals& refusals() {
  static auto* const state = new Refusals;
  return *state;
}

std::optional<Explanation> find_refusal(const std::string& message) {
  const std::scoped_lock lock(refusals().mutex);
  for (const auto& [text, explanation] : refusals().latest) {
    if (message.find(text) != std::string::npos) return explanation;
  }
  return std::nullopt;
}

// Python names a module by its place here. Guarded by the GIL.
struct Site {
  std::string_view label;
  int modules;
};

std::vector<Site>& sites() {
  static auto* const all = new std::vector<Site>;
  return *all;
}

thread_local std::size_t current_site = 0;  // 0 is outside any module.

// Null, with Python's error set, unless `place` is one in sites().
const Site* find_site(PyObject* place) {
  const std::size_t index = PyLong_AsSize_t(place);
  if (index < sites().size()) return &sites()[index];
  PyErr_SetString(PyExc_ValueError, "there is no such site");
  return nullptr;
}

// Each call of a module makes these two calls, so they do without pybind11's slower dispatch.
// The first gives the outer site, or 0 if it has entered none and Python must see to the call.
PyObject* enter_inner_site(PyObject* /*self*/, PyObject* place) {
  const Site* site = find_site(place);
  if (site == nullptr) return nullptr;
  const auto index = static_cast<std::size_t>(site - sites().data());
  const bool has_entered = index != 0 && dtr::internal::enter_inner_module(site->label);
  return PyLong_FromSize_t(has_entered ? std::exchange(current_site, index) : 0);
}

PyObject* return_to_site(PyObject* /*self*/, PyObject* place) {
  const Site* site = find_site(place);
  if (site == nullptr) return nullptr;
  current_site = site - sites().data();
  dtr::internal::return_to_module(site->label);
  Py_RETURN_NONE;
}

}  // namespace

void keep_for_exception(const std::string& message, Explanation explanation) {
  const std::scoped_lock lock(refusals().mutex);
  refusals().latest.emplace_front(message, std::move(explanation));
  if (refusals().latest.size() > Refusals::kMost) refusals().latest.pop_back();
}

void bind_explanations(py::module_& module) {
  namespace internal = dtr::internal;
  py::class_<Explanation>(module, "Explanation")
      .def_readonly("device", &Explanation::device)
      .def_readonly("peak_bytes", &Explanation::peak_bytes)
      .def_readonly("requested_bytes", &Explanation::requested_bytes)
      .def_readonly("suggested_limit_bytes", &Explanation::suggested_limit_bytes)
      .def("holdings",
           [](const Explanation& self) {
             py::list rows;
             for (const auto& h : self.holdings) {
               rows.append(py::make_tuple(h.kind, h.module, h.reason, h.remedy, h.bytes));
             }
             return rows;
           })
      .def("recomputed",
           [](const Explanation& self) {
             py::list rows;
             for (const auto& r : self.recomputed) {
               rows.append(py::make_tuple(r.module, r.operators, r.seconds, r.tiled_operators,
                                          r.split_operators));
             }
             return rows;
           })
      .def("__str__", [](const Explanation& self) { return c10::str(self); });
  module.def("find_refusal", &find_refusal);
  module.def("add_site", [](const std::string& label, int modules) {
    sites().push_back({internal::intern_label(label), modules});
    return sites().size() - 1;
  });
  module.def("note_weight",
             [](const at::Tensor& weight, std::size_t site, bool is_trained, bool is_looked_up) {
               internal::note_weight(weight, sites().at(site).label, is_trained, is_looked_up);
             });
  module.def("note_distribution", &internal::note_distribution);
  module.def("note_optimized_weight", &internal::note_optimized_weight);
  module.def("note_gradient", &internal::note_gradient);
  module.def("note_optimizer_state", &internal::note_optimizer_state);
  module.def("is_noted", &internal::is_noted);
  module.def("note_failure", &internal::note_failure);
  sites().push_back({});
  module.def("current_site", [] { return current_site; });
  module.def("enter_site", [](std::size_t site) {
    internal::enter_module(sites().at(site).label, sites()[site].modules);
    return std::exchange(current_site, site);
  });
  static std::array<PyMethodDef, 3> quick{{{"enter_inner_site", &enter_inner_site, METH_O},
                                           {"return_to_site", &return_to_site, METH_O},
                                           {}}};
  if (PyModule_AddFunctions(module.ptr(), quick.data()) != 0) throw py::error_already_set();
}
