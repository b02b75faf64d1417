#include "explanation_bindings.h"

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
  // These take and give places in sites(), where 0 is outside any module.
  sites().push_back({});
  static thread_local std::size_t current = 0;
  module.def("current_site", [] { return current; });
  module.def("enter_site", [](std::size_t site) {
    internal::enter_module(sites().at(site).label, sites()[site].modules);
    return std::exchange(current, site);
  });
  module.def("return_to_site", [](std::size_t site) {
    internal::return_to_module(sites().at(current = site).label);
  });
}
