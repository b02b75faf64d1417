#include "api/explanations.h"

#include "api/offloading.h"
#include "checkpoint_tensor/checkpoint_tensor_impl.h"
#include "explanation/summary.h"
#include "locking/lock.h"
#include "operators/arguments.h"
#include "runtime/runtime.h"
#include "runtime/scope/autograd_clock.h"
#include "runtime/scope/modules.h"
#include "runtime/scope/updates.h"

namespace dtr {

std::ostream& operator<<(std::ostream& stream, const Explanation& explanation) {
  return stream << explanation::format(explanation);
}

namespace internal {
namespace {

using runtime::Process;
using runtime::Role;

// An offloadable constant counts as plain here.
c10::StorageImpl* plain_storage_of(const at::Tensor& tensor) {
  const c10::TensorImpl& impl = *tensor.unsafeGetTensorImpl();
  c10::StorageImpl* storage = checkpoint_tensor::peek_storage(impl);
  const auto* ours = checkpoint_tensor::CheckpointStorage::tracked(storage);
  const bool is_plain =
      operators::is_ordinary(impl) && (ours == nullptr || ours->value.load()->is_offloadable());
  return is_plain ? storage : nullptr;
}

// Null if the tensor has no storage that can take a role.
Role* note_as_weight(const locking::Lock& lock, const at::Tensor& weight, bool is_trained) {
  c10::StorageImpl* storage = plain_storage_of(weight);
  if (storage == nullptr) return nullptr;
  Role& role = Process::get(lock).roles.note(*storage);
  role.is_weight = true;
  role.is_trained = is_trained;
  return &role;
}

}  // namespace

std::string_view intern_label(std::string_view label) { return engine::intern(label); }

void enter_module(std::string_view label, int modules) {
  runtime::ModulePosition& position = runtime::this_threads_module();
  if (position.label.empty()) {
    if (runtime::forget_failed_update()) {
      const locking::Lock lock;
      for (runtime::Runtime* one : runtime::Runtime::all(lock))
        one->limiter().forget_failed_update();
    }
    end_loans();
    position = {.modules = modules};
  }
  ++position.calls;
  position.label = label;
}

bool enter_inner_module(std::string_view label) {
  if (runtime::this_threads_module().label.empty() || runtime::is_in_backward()) return false;
  enter_module(label, 0);
  return true;
}

void return_to_module(std::string_view label) { runtime::this_threads_module().label = label; }

void note_weight(const at::Tensor& weight, std::string_view label, bool is_trained,
                 bool is_looked_up) {
  const locking::Lock lock;
  Role* role = note_as_weight(lock, weight, is_trained);
  if (role == nullptr) return;
  role->module = label;
  if (!is_looked_up && weight.dim() == 2 && weight.is_floating_point()) {
    role->rows = static_cast<std::int32_t>(std::min<std::int64_t>(weight.size(0), INT32_MAX));
  }
}

void note_distribution(const at::Tensor& weight, bool is_replicated, bool is_sharded) {
  const locking::Lock lock;
  if (c10::StorageImpl* storage = plain_storage_of(weight)) {
    Role& role = Process::get(lock).roles.note(*storage);
    role.is_replicated = is_replicated;
    role.is_sharded = is_sharded;
  }
}

void note_optimized_weight(const at::Tensor& weight, int states, bool is_trained) {
  const locking::Lock lock;
  if (Role* role = note_as_weight(lock, weight, is_trained)) {
    role->states = is_trained ? states : 0;
    role->has_optimizer = is_trained;
  }
}

void note_gradient(const at::Tensor& gradient) {
  const locking::Lock lock;
  if (c10::StorageImpl* storage = plain_storage_of(gradient))
    Process::get(lock).origins.note(*storage) = {runtime::MemoryKind::kGradients};
}

void note_optimizer_state(const at::Tensor& state) {
  const locking::Lock lock;
  if (c10::StorageImpl* storage = plain_storage_of(state))
    Process::get(lock).roles.note(*storage) = {};
}

bool is_noted(const at::Tensor& tensor) {
  const locking::Lock lock;
  const c10::StorageImpl* storage = plain_storage_of(tensor);
  return storage == nullptr || Process::get(lock).roles.find(storage) != nullptr;
}

void note_failure(std::optional<c10::Device> device) {
  const locking::Lock lock;
  for (runtime::Runtime* runtime : runtime::Runtime::all(lock)) {
    if (!device || runtime->device().id() == *device) runtime->logs().note_failure();
  }
}

}  // namespace internal
}  // namespace dtr
