#include "api/explanations.h"

#include "api/offloading.h"
#include "checkpoint_tensor/checkpoint_tensor_impl.h"
#include "explanation/summary.h"
#include "locking/lock.h"
#include "overloads/arguments.h"
#include "runtime/modules.h"
#include "runtime/runtime.h"

namespace dtr {

std::ostream& operator<<(std::ostream& stream, const Explanation& explanation) {
  return stream << explanation::format(explanation);
}

namespace internal {
namespace {

using runtime::Kind;
using runtime::Origin;
using runtime::Origins;

// An offloadable constant counts as plain here.
c10::StorageImpl* plain_storage_of(const at::Tensor& tensor) {
  const c10::TensorImpl& impl = *tensor.unsafeGetTensorImpl();
  c10::StorageImpl* storage = checkpoint_tensor::peek_storage(impl);
  const auto* ours = checkpoint_tensor::CheckpointStorage::tracked(storage);
  const bool is_plain =
      overloads::is_ordinary(impl) && (ours == nullptr || ours->value.load()->offloadable);
  return is_plain ? storage : nullptr;
}

void note_origin(const at::Tensor& tensor, const Origin& origin) {
  if (c10::StorageImpl* storage = plain_storage_of(tensor))
    Origins::instance().note(*storage, origin);
}

// With what is known of it already.
Origin origin_of_weight(const at::Tensor& weight, bool is_trained) {
  const Origin* known = Origins::instance().find(plain_storage_of(weight));
  Origin origin =
      known != nullptr && known->kind == Kind::kWeights ? *known : Origin{Kind::kWeights};
  origin.gradients = is_trained ? 1 : 0;
  return origin;
}

}  // namespace

std::string_view intern_label(std::string_view label) { return engine::intern(label); }

void enter_module(std::string_view label, int modules) {
  runtime::ModulePosition& position = runtime::this_threads_module();
  if (position.label.empty()) {
    end_loans();
    position = {.modules = modules};
  }
  ++position.calls;
  position.label = label;
}

void return_to_module(std::string_view label) { runtime::this_threads_module().label = label; }

void note_weight(const at::Tensor& weight, std::string_view label, bool is_trained,
                 bool is_looked_up) {
  const locking::Lock lock;
  Origin origin = origin_of_weight(weight, is_trained);
  origin.module = label;
  if (!is_looked_up && plain_storage_of(weight) != nullptr && weight.dim() == 2 &&
      weight.is_floating_point()) {
    origin.rows = static_cast<std::int32_t>(std::min<std::int64_t>(weight.size(0), INT32_MAX));
  }
  note_origin(weight, origin);
}

void note_optimized_weight(const at::Tensor& weight, int states, bool is_trained) {
  const locking::Lock lock;
  Origin origin = origin_of_weight(weight, is_trained);
  origin.states = is_trained ? states : 0;
  origin.has_optimizer = is_trained;
  note_origin(weight, origin);
}

void note_gradient(const at::Tensor& gradient) {
  const locking::Lock lock;
  note_origin(gradient, {Kind::kGradients});
}

void note_optimizer_state(const at::Tensor& state) {
  const locking::Lock lock;
  note_origin(state, {Kind::kOptimizerState});
}

bool is_noted(const at::Tensor& tensor) {
  const locking::Lock lock;
  const c10::StorageImpl* storage = plain_storage_of(tensor);
  const Origin* origin = Origins::instance().find(storage);
  return storage == nullptr || (origin != nullptr && runtime::outlasts_steps(origin->kind));
}

void note_failure(std::optional<c10::Device> device) {
  const locking::Lock lock;
  for (runtime::Runtime* runtime : runtime::Runtime::all()) {
    if (!device || runtime->device().id() == *device) runtime->log_endings().note_failure();
  }
}

}  // namespace internal
}  // namespace dtr
