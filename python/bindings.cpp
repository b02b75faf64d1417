#include <dtr/dtr.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/utils/pybind.h>

#include <system_error>

#include "address_bindings.h"
#include "api/internal.h"
#include "api/offloading.h"
#include "api/updates.h"
#include "explanation_bindings.h"
#include "foreign_bindings.h"

namespace {

PyObject* budget_exceeded_type = nullptr;

// torch turns this into our Python class wherever it surfaces, and making it needs no GIL.
struct PythonBudgetExceeded final : torch::PyTorchError {
  using PyTorchError::PyTorchError;
  PyObject* python_type() override { return budget_exceeded_type; }
};

std::exception_ptr make_refusal(std::string message, dtr::Explanation explanation) {
  keep_for_exception(message, std::move(explanation));
  return std::make_exception_ptr(PythonBudgetExceeded(std::move(message)));
}

void block_without_gil(const std::function<void()>& wait) {
  std::optional<py::gil_scoped_release> released;
  if (Py_IsInitialized() != 0 && PyGILState_Check() != 0) released.emplace();
  wait();
}

void run_with_gil(const std::function<void()>& work) {
  std::optional<py::gil_scoped_acquire> acquired;
  if (Py_IsInitialized() != 0) acquired.emplace();
  work();
}

std::uint64_t current_task() {
  // Without the GIL this is C++ code, or one of our functions that asks for no task.
  if (Py_IsInitialized() == 0 || PyGILState_Check() == 0) return 0;
  return py::module_::import("torch_dtr._openers").attr("current_task")().cast<std::uint64_t>();
}

// Without the GIL the count may be out of date, as it may be a moment after any reading.
std::size_t count_references(void* object) { return Py_REFCNT(static_cast<PyObject*>(object)); }

// Local, so it comes before torch's translator, which makes a RuntimeError of every standard error.
void translate(std::exception_ptr error) {  // NOLINT(performance-unnecessary-value-param)
  try {
    if (error) std::rethrow_exception(error);
  } catch (const std::invalid_argument& invalid) {
    PyErr_SetString(PyExc_ValueError, invalid.what());
  } catch (const std::system_error& failure) {
    PyErr_SetObject(PyExc_OSError, py::make_tuple(failure.code().value(), failure.what()).ptr());
  }
}

dtr::Limit to_limit(const std::optional<std::string>& text) {
  return text ? dtr::Limit(*text) : dtr::Limit(std::nullopt);
}

// A pickle holds these in order. New ones go at the end, so that older pickles stay readable.
auto fields(dtr::Stats& s) {
  return std::tie(s.limit_bytes, s.peak_bytes, s.evictions, s.recomputed_ops, s.overshoots,
                  s.retries, s.compute_seconds, s.recompute_seconds, s.search_seconds,
                  s.reserved_peak_bytes, s.cache_flushes, s.planned_steps, s.offloaded_bytes,
                  s.transfer_wait_seconds, s.tiled_ops, s.split_ops);
}

py::tuple pickle_stats(dtr::Stats stats) {
  return py::make_tuple(
      std::apply([](auto... all) { return py::make_tuple(all...); }, fields(stats)));
}

dtr::Stats unpickle_stats(const py::tuple& state) {
  const auto values = state[0].cast<py::tuple>();
  std::size_t next = 0;
  const auto fill = [&]<typename Field>(Field& field) {
    if (next < values.size()) field = values[next++].cast<Field>();
  };
  dtr::Stats stats;
  std::apply([&](auto&... all) { (fill(all), ...); }, fields(stats));
  return stats;
}

void bind_budgets(py::module_& module) {
  using dtr::Options;
  using dtr::Stats;
  using Text = const std::optional<std::string>&;
  const py::call_guard<py::gil_scoped_release> without_gil;

  py::class_<Stats>(module, "Stats", "What happened under a budget. Prints as a table.")
      .def(py::init<>())
      .def_readonly("limit_bytes", &Stats::limit_bytes)
      .def_readonly("peak_bytes", &Stats::peak_bytes)
      .def_readonly("evictions", &Stats::evictions)
      .def_readonly("recomputed_ops", &Stats::recomputed_ops)
      .def_readonly("overshoots", &Stats::overshoots)
      .def_readonly("retries", &Stats::retries)
      .def_readonly("compute_seconds", &Stats::compute_seconds)
      .def_readonly("recompute_seconds", &Stats::recompute_seconds)
      .def_readonly("search_seconds", &Stats::search_seconds)
      .def_readonly("reserved_peak_bytes", &Stats::reserved_peak_bytes)
      .def_readonly("cache_flushes", &Stats::cache_flushes)
      .def_readonly("planned_steps", &Stats::planned_steps)
      .def_readonly("offloaded_bytes", &Stats::offloaded_bytes)
      .def_readonly("transfer_wait_seconds", &Stats::transfer_wait_seconds)
      .def_readonly("tiled_ops", &Stats::tiled_ops)
      .def_readonly("split_ops", &Stats::split_ops)
      .def(py::pickle(&pickle_stats, &unpickle_stats))
      .def("__repr__", [](const Stats& stats) { return c10::str(stats); });

  py::class_<Options>(module, "Options")
      .def(py::init<>())
      .def_readwrite("device", &Options::device)
      .def_readwrite("policy", &Options::policy)
      .def_readwrite("strict", &Options::strict)
      .def_readwrite("log", &Options::log)
      .def_readwrite("max_slowdown", &Options::max_slowdown)
      .def_readwrite("min_bytes", &Options::min_bytes)
      .def_readwrite("profile", &Options::profile)
      .def_readwrite("replay_nondeterministic", &Options::replay_nondeterministic)
      .def_readwrite("log_steps", &Options::log_steps)
      .def_readwrite("offload", &Options::offload)
      .def_readwrite("offload_model", &Options::offload_model)
      .def_readwrite("tiles", &Options::tiles)
      .def_readwrite("exact", &Options::exact)
      .def("set_offload_limit",
           [](Options& options, Text limit) { options.offload_limit = to_limit(limit); });

  py::class_<dtr::Budget, std::shared_ptr<dtr::Budget>>(module, "Budget")
      .def(py::init([](Text limit, const Options& options) {
        return std::make_shared<dtr::Budget>(to_limit(limit), options);
      }))
      .def("close", &dtr::Budget::close, without_gil)
      .def("stats", &dtr::Budget::stats)
      .def("explain", &dtr::Budget::explain)
      .def("device", &dtr::Budget::device);

  py::class_<dtr::Paused>(module, "Paused").def(py::init<>()).def("close", &dtr::Paused::close);

  module.def("on_update_begins", &dtr::internal::on_update_begins);
  module.def("on_update_ends", &dtr::internal::on_update_ends);
  module.def("protect_update", &dtr::internal::protect_update);
  module.def("abandon_update", &dtr::internal::abandon_update);
  module.def("has_update_written", &dtr::internal::has_update_written);
  module.def("finish_update", torch::wrap_pybind_function(dtr::internal::finish_update));
  module.def("require_room", torch::wrap_pybind_function(dtr::internal::require_room));
  module.def("find_room", &dtr::internal::find_room);
  module.def("check_may_set_budget", &dtr::internal::check_may_set_budget);
  module.def("validate", [](Text limit, const Options& options) {
    to_limit(limit);
    dtr::internal::validate(options);
  });
  module.def("find_limit_bytes", [](Text limit, const Options& options) {
    return dtr::internal::find_limit_bytes(to_limit(limit), options);
  });
  module.def("set_memory_budget", [](Text limit, const Options& options) {
    return dtr::set_memory_budget(to_limit(limit), options);
  });
  module.def("unset_memory_budget", &dtr::unset_memory_budget);
  module.def("memory_allocated", &dtr::memory_allocated);
  module.def("new_log", &dtr::new_log);
  module.def("flush_logs", &dtr::internal::flush_logs);
  module.def("annotate_log", &dtr::annotate_log);
}

void bind_tensors(py::module_& module) {
  const py::call_guard<py::gil_scoped_release> without_gil;
  module.def("checkpoint", &dtr::checkpoint, without_gil);
  module.def("decheckpoint", &dtr::decheckpoint, without_gil);
  module.def("is_checkpoint", &dtr::is_checkpoint);
  module.def("is_evicted", &dtr::is_evicted);
  module.def("pin", &dtr::pin, without_gil);
  module.def("evict", &dtr::evict);
  module.def("evict_all", &dtr::evict_all);
  module.def("allow_replay", &dtr::allow_replay);
  module.def("before_reallocation", &dtr::internal::before_reallocation);
  module.attr("CAN_WATCH_WRITES") = dtr::internal::can_watch_writes();
  module.def("before_version_moves", &dtr::internal::before_version_moves);
  module.def("after_sharing", &dtr::internal::after_sharing);
  module.def("note_gather", &dtr::internal::note_gather);
  module.def("suspend", &dtr::internal::suspend);
  module.def("resume", &dtr::internal::resume);
  module.def("does_history_read", &dtr::internal::does_history_read);
  module.def("keep_to_plain_peak", &dtr::internal::keep_to_plain_peak);
  module.def("set_unchecked_operators", &dtr::internal::set_unchecked_operators);
  module.def("finish_input_checks", &dtr::internal::finish_input_checks, without_gil);
  module.def("wait_for_autograd_threads", &dtr::internal::wait_for_autograd_threads, without_gil);
  module.def("learn_storage_slices", &dtr::internal::learn_storage_slices);
  module.def("set_evict_after_every_call", &dtr::internal::set_evict_after_every_call);
  module.def("set_ignores_timings", &dtr::internal::set_ignores_timings);
  module.def("set_tiles_everything", &dtr::internal::set_tiles_everything);
  module.def("describe_operator", &dtr::internal::describe_operator);
  module.def("history_size", &dtr::internal::history_size);
}

void bind_offloading(py::module_& module) {
  const py::call_guard<py::gil_scoped_release> without_gil;
  module.def("offload", &dtr::offload, without_gil);
  module.def("keep_offloading", &dtr::internal::keep_offloading, without_gil);
  module.def("is_offloading", &dtr::internal::is_offloading);
  module.def("offloads_models", &dtr::internal::offloads_models);
  module.def("is_offloadable", &dtr::internal::is_offloadable);
  module.def("disallow_offloading", &dtr::internal::disallow_offloading);
  module.def("end_loans", &dtr::internal::end_loans, without_gil);
  module.def("expect_offloadable_state", &dtr::internal::expect_offloadable_state);
  module.def("copy_out_of_file", &dtr::internal::copy_out_of_file, without_gil);
  module.def("view_on_host", &dtr::internal::view_on_host, without_gil);
  module.def("lay_over_host_storage", &dtr::internal::lay_over_host_storage);
}

}  // namespace

PYBIND11_MODULE(_C, module) {
  budget_exceeded_type = PyErr_NewExceptionWithDoc(
      "torch_dtr.BudgetExceeded",
      "The limit cannot be met. Tensors keep their values, and a step with a larger limit works.",
      py::module_::import("torch").attr("OutOfMemoryError").ptr(), nullptr);
  if (budget_exceeded_type == nullptr) throw py::error_already_set();
  module.attr("BudgetExceeded") = py::handle(budget_exceeded_type);
  dtr::internal::set_interpreter_hooks(
      {make_refusal, block_without_gil, run_with_gil, current_task, count_references});
  py::register_local_exception_translator(translate);
  bind_explanations(module);
  bind_budgets(module);
  bind_tensors(module);
  bind_offloading(module);
  bind_foreign_kernels(module);
  bind_addresses(module);
}
