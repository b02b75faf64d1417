// Dynamic Tensor Rematerialization for LibTorch.
//
//   dtr::Budget budget("2GiB");
//   model->forward(x).sum().backward();
//   std::cout << budget.stats();
//
// Bad limits and options throw std::invalid_argument. docs/api.md has the details.
#pragma once

#include <ATen/core/Tensor.h>
#include <dtr/errors.h>
#include <dtr/export.h>
#include <dtr/stats.h>

#include <atomic>
#include <concepts>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace dtr {

namespace runtime {
struct Scope;
}

// Bytes; text such as "2GiB", "512 MB", "80%", "auto" or "min"; or std::nullopt, to track and never
// evict.
class DTR_API Limit {
 public:
  // NOLINTBEGIN(google-explicit-constructor): a limit is written as its plain value.
  template <std::integral Integer>
  Limit(Integer bytes) : Limit(std::to_string(bytes)) {}
  Limit(std::nullopt_t /*none*/) {}
  Limit(const char* text) : Limit(std::string(text)) {}
  Limit(const std::string& text);
  // NOLINTEND(google-explicit-constructor)

  bool is_automatic() const { return automatic_; }
  bool is_minimal() const { return minimal_; }
  std::optional<std::int64_t> bytes() const { return bytes_; }
  // Of all of the device's memory: 0.8 for "80%".
  std::optional<double> share() const { return share_; }

 private:
  std::optional<std::int64_t> bytes_;
  std::optional<double> share_;
  bool automatic_ = false;
  bool minimal_ = false;
};

// An option that is not set comes from this thread's enclosing budget, or else is the default.
struct Options {
  std::optional<c10::Device> device;      // The current accelerator, else the CPU.
  std::optional<std::string> policy;      // "auto"
  std::optional<bool> strict;             // true; false goes over the limit rather than throw.
  std::optional<std::string> log;         // A file to write.
  std::optional<double> max_slowdown;     // 3; a step that recomputes more counts as thrashing.
  std::optional<std::int64_t> min_bytes;  // Smaller results stay plain. Default: adapts.
  std::optional<std::string> profile;     // "a100-80gb"; estimates the costs on the meta device.
  // false; whether to evict the results of kernels that may give other bits when run again.
  std::optional<bool> replay_nondeterministic;
  std::optional<std::int64_t> log_steps;  // All; the log ends after so many steps.
  // None; "host" or a folder, to evict also by moving tensors there.
  std::optional<std::string> offload;
  std::optional<Limit> offload_limit;  // "auto"; the most bytes to keep there.
  std::optional<bool> tiles;           // true; false runs every operator whole.
  // false; true is as if offload() had been called on each leaf that needs a gradient, from the
  // step after an operator has first read it. It needs `offload`.
  std::optional<bool> offload_model;
  // true; false lets products and sums across rows run by tiles too, which may round otherwise.
  std::optional<bool> exact;
};

// Holds the device's live tensor bytes under a limit, for the operators of the thread that made it
// and of that thread's backward passes. The limit stays in force for a backward pass that follows.
class DTR_API Budget {
 public:
  explicit Budget(const Limit& limit, const Options& options = {});
  Budget(const Budget&) = delete;
  Budget& operator=(const Budget&) = delete;
  ~Budget();

  // Ends the budget early. Unlike the destructor, it throws if the log could not be written.
  void close();

  c10::Device device() const;
  Stats stats() const;
  // What held the memory at the peak so far, and what has been recomputed.
  Explanation explain() const;

 private:
  std::shared_ptr<runtime::Scope> scope_;
};

// While one exists, the results of the thread that made it are plain tensors, with no history.
// Their memory still counts, and other tensors are still evicted to make room for it.
class DTR_API Paused {
 public:
  Paused();
  Paused(const Paused&) = delete;
  Paused& operator=(const Paused&) = delete;
  ~Paused() { close(); }

  // Ends the pause early.
  void close();

 private:
  std::shared_ptr<std::atomic<int>> pauses_;
};

// A budget without a guard. It replaces the one that the last call made.
DTR_API std::shared_ptr<Budget> set_memory_budget(const Limit& limit, const Options& options = {});
DTR_API void unset_memory_budget();

// The quantity that limits and peaks speak of.
DTR_API std::int64_t memory_allocated(std::optional<c10::Device> device = std::nullopt);

// An evictable, differentiable copy of `tensor`, or the tensor itself if it is evictable already.
DTR_API at::Tensor checkpoint(const at::Tensor& tensor);
// A plain, differentiable alias of `tensor`, which is pinned to that end.
DTR_API at::Tensor decheckpoint(const at::Tensor& tensor);
DTR_API bool is_checkpoint(const at::Tensor& tensor);
DTR_API bool is_evicted(const at::Tensor& tensor);
// Recomputes the tensor if need be, and keeps it resident for good.
DTR_API void pin(const at::Tensor& tensor);
// Frees the tensor's memory until it is next used. False if it cannot be recomputed.
DTR_API bool evict(const at::Tensor& tensor);
// Evicts all that can be evicted, on all devices, and returns how many storages that was.
DTR_API std::int64_t evict_all();

// Lets this and later budgets offload these tensors, such as a module's parameters(), and their
// gradients, if they have Options::offload. If your code takes the address of one, it stays in
// memory until the next such call.
DTR_API void offload(const std::vector<at::Tensor>& tensors);

// Ends the current log and starts another. Outside a budget, it names the next budget's log.
DTR_API void new_log(const std::string& path);
// Does nothing if no log is being written.
DTR_API void annotate_log(std::string_view text);

// Promises that a custom operator ("namespace::name") has no effect beyond its results and its
// declared writes, and gives the same bits for the same arguments and generator state. A pattern
// such as "mylib::*" covers all operators that match it, also those that are defined later.
DTR_API void allow_replay(const std::string& name);

}  // namespace dtr
