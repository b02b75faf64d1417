// What the Python package needs of the library besides <dtr/dtr.h>.
#pragma once

#include <ATen/core/Tensor.h>
#include <dtr/explanation.h>
#include <dtr/export.h>

#include <exception>
#include <functional>
#include <optional>
#include <string>
#include <vector>

namespace dtr {
struct Options;
}  // namespace dtr

namespace dtr::internal {

struct InterpreterHooks {
  std::exception_ptr (*make_refusal)(std::string message, Explanation explanation);
  // Runs `wait` without the GIL.
  void (*block_on)(const std::function<void()>& wait);
  void (*run_with_gil)(const std::function<void()>& work);
  // A number for the running asyncio task, or 0.
  std::uint64_t (*current_task)();
  // Must not take the GIL.
  std::size_t (*count_references)(void* object);
};
DTR_API void set_interpreter_hooks(const InterpreterHooks& hooks);

// Throws std::invalid_argument as a Budget with these options would.
DTR_API void validate(const Options& options);
// Empty unless the limit is a size or a share.
DTR_API std::optional<std::int64_t> find_limit_bytes(const Limit& limit, const Options& options);
// Throws if a budget that began now would not outlast what this thread is in.
DTR_API void check_may_set_budget();
// To be called before a storage is resized or moved, which PyTorch does without any operator.
DTR_API void before_reallocation(const c10::Storage& storage);
// False before torch 2.13. Then the second is to be called when a version moves ahead of a write.
DTR_API bool can_watch_writes();
DTR_API void before_version_moves(const at::Tensor& tensor);
// To be called after a storage has moved to shared memory, so that it goes on counting.
DTR_API void after_sharing(const c10::Storage& storage);
// To be called once, with any storage and a slice of it.
DTR_API void learn_storage_slices(const c10::Storage& whole, const c10::Storage& slice);
// See runtime/sharding/suspension.h for these five.
DTR_API void note_gather(const std::vector<at::Tensor>& weights,
                         const std::vector<at::Tensor>& shards);
DTR_API void suspend(const std::vector<at::Tensor>& weights, const std::vector<at::Tensor>& shards);
DTR_API void resume(const std::vector<at::Tensor>& weights, const std::vector<at::Tensor>& shards,
                    bool may_be_the_same);
DTR_API bool does_history_read(const std::vector<at::Tensor>& weights);
DTR_API void keep_to_plain_peak(const std::vector<at::Tensor>& freed_weights);
// See hooks/operators.h.
DTR_API void set_unchecked_operators(std::vector<std::string> patterns);
// Waits for the comparisons that are on their way, and throws if one has found a changed input.
DTR_API void finish_input_checks();
// To be called at exit, without the GIL. See runtime/scope/autograd_threads.h.
DTR_API void wait_for_autograd_threads();
// Throws std::system_error if an open log could not be written.
DTR_API void flush_logs();
DTR_API void set_evict_after_every_call(bool on);
// For tests: every call of any size runs by rows if it can, on the devices that have had a budget.
DTR_API void set_tiles_everything(bool on);
DTR_API void set_ignores_timings(bool on);
DTR_API std::string describe_operator(const std::string& name);
// The values and operators that all engines hold.
DTR_API std::int64_t history_size();

// Puts in place the hooks that a scope on the device needs.
void prepare_device(c10::Device device);
// REQUIRES: the lock is not held.
std::uint64_t current_task();
// The device that an option names, or that its absence means, with its index.
c10::Device resolve_device(std::optional<c10::Device> device);

}  // namespace dtr::internal
