#include <ATen/SparseCsrTensorImpl.h>
#include <ATen/SparseTensorImpl.h>
#include <ATen/ops/_sparse_compressed_tensor_unsafe.h>
#include <ATen/ops/_sparse_coo_tensor_with_dims_and_tensors.h>

#include "checkpoint_tensor/kernel_scope.h"
#include "hooks/special_kernels.h"
#include "operators/arguments.h"
#include "overloads/foreign.h"

namespace dtr::hooks {
namespace {

// What a sparse tensor is besides its parts, which are dense tensors.
class SparseForm {
 public:
  // Appends the tensor's parts.
  SparseForm(const at::Tensor& tensor, std::vector<at::Tensor>& parts)
      : sizes_(tensor.sizes().vec()), options_(tensor.options()),
        requires_grad_(tensor.requires_grad()) {
    if (tensor.is_sparse()) {
      const auto& impl = static_cast<const at::SparseTensorImpl&>(*tensor.unsafeGetTensorImpl());
      parts.insert(parts.end(), {impl.indices(), impl.values()});
      coalesced_ = impl.coalesced();
    } else {
      const auto& impl = static_cast<const at::SparseCsrTensorImpl&>(*tensor.unsafeGetTensorImpl());
      parts.insert(parts.end(), {impl.compressed_indices(), impl.plain_indices(), impl.values()});
    }
  }

  // Takes its parts from the front.
  at::Tensor assemble(std::span<const at::Tensor>& parts) const {
    const bool is_coo = options_.layout() == c10::kSparse;
    const auto own = std::exchange(parts, parts.subspan(is_coo ? 2 : 3));
    const at::Tensor tensor =
        is_coo ? at::_sparse_coo_tensor_with_dims_and_tensors(
                     own[0].size(0), own[1].dim() - 1, sizes_, own[0], own[1], options_, coalesced_)
               : at::_sparse_compressed_tensor_unsafe(own[0], own[1], own[2], sizes_, options_);
    // Some kernels return more if a gradient will be wanted.
    if (requires_grad_ && !tensor.is_inference()) tensor.set_requires_grad(true);
    return tensor;
  }

 private:
  std::vector<std::int64_t> sizes_;
  c10::TensorOptions options_;
  bool requires_grad_;
  bool coalesced_ = false;
};

// PyTorch's own kernel for one product on one kind of sparse tensor.
struct SparseKernel {
  c10::OperatorHandle op;
  c10::SafeKernelFunction function;
  std::shared_ptr<const operators::OperatorInfo> info;
};

class SparseLaunch final : public overloads::ForeignLaunch {
 public:
  // Appends the dense arguments, and the parts of the sparse ones, to `reads`.
  SparseLaunch(const SparseKernel& kernel, c10::DispatchKeySet keys,
               std::span<const c10::IValue> arguments, std::vector<at::Tensor>& reads)
      : ForeignLaunch(kernel.info), kernel_(kernel), keys_(keys) {
    for (const c10::IValue& argument : arguments) {
      if (!argument.isTensor()) {
        arguments_.emplace_back(argument);
      } else if (argument.toTensor().layout() == c10::kStrided) {
        arguments_.emplace_back(Dense());
        reads.push_back(argument.toTensor());
      } else {
        arguments_.emplace_back(SparseForm(argument.toTensor(), reads));
      }
    }
  }

  std::vector<at::Tensor> run(std::span<const at::Tensor> reads,
                              std::span<const at::Tensor> /*writes*/) const override {
    torch::jit::Stack stack;
    for (const auto& argument : arguments_) {
      if (const auto* form = std::get_if<SparseForm>(&argument)) {
        stack.emplace_back(form->assemble(reads));
      } else if (const auto* value = std::get_if<c10::IValue>(&argument)) {
        stack.push_back(*value);
      } else {
        stack.emplace_back(std::exchange(reads, reads.subspan(1)).front());
      }
    }
    kernel_.function.callBoxed(kernel_.op, keys_, &stack);
    std::vector<at::Tensor> results;
    for (c10::IValue& result : stack) results.push_back(std::move(result).toTensor());
    return results;
  }

 private:
  struct Dense {};

  const SparseKernel& kernel_;
  c10::DispatchKeySet keys_;
  std::vector<std::variant<c10::IValue, Dense, SparseForm>> arguments_;
};

class SparseProduct final : public c10::OperatorKernel {
 public:
  explicit SparseProduct(SparseKernel kernel) : kernel_(std::move(kernel)) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                  torch::jit::Stack* stack) {
    const auto arguments = std::span(*stack).last(op.schema().arguments().size());
    if (!checkpoint_tensor::is_intercepting() || !can_be_taken_apart(arguments)) {
      return kernel_.function.callBoxed(op, keys, stack);
    }
    std::vector<at::Tensor> reads;
    auto launch = c10::make_intrusive<SparseLaunch>(kernel_, keys, arguments, reads);
    torch::jit::drop(*stack, arguments.size());
    for (at::Tensor& result : overloads::run_foreign(std::move(launch), reads, {})) {
      stack->emplace_back(std::move(result));
    }
  }

 private:
  // Without a dense operand the result is sparse, and would stay resident anyway.
  static bool can_be_taken_apart(std::span<const c10::IValue> arguments) {
    bool any_dense = false;
    bool all_known = true;
    replay::for_each_tensor(arguments, [&](const at::Tensor& tensor, replay::Place /*place*/) {
      c10::TensorImpl* impl = tensor.unsafeGetTensorImpl();
      const bool is_sparse = dynamic_cast<at::SparseTensorImpl*>(impl) != nullptr ||
                             dynamic_cast<at::SparseCsrTensorImpl*>(impl) != nullptr;
      const bool is_dense = operators::is_ordinary(*impl);
      any_dense = any_dense || is_dense;
      all_known = all_known && (is_dense || (is_sparse && !impl->is_python_dispatch() &&
                                             !impl->is_conj() && !impl->is_neg()));
    });
    return any_dense && all_known;
  }

  SparseKernel kernel_;
};

}  // namespace

void hook_sparse_products() {
  using c10::DispatchKey;
  for (const char* name : {"aten::mm", "aten::addmm", "aten::_sparse_addmm", "aten::mv",
                           "aten::bmm", "aten::_sparse_mm_reduce_impl"}) {
    const c10::OperatorHandle op = c10::Dispatcher::singleton().findSchemaOrThrow(name, "");
    for (const DispatchKey key : {DispatchKey::SparseCPU, DispatchKey::SparseCsrCPU,
                                  DispatchKey::SparseCUDA, DispatchKey::SparseCsrCUDA}) {
      if (!op.hasComputedKernelForDispatchKey(key)) continue;
      // cuSPARSE's default algorithms do not promise the same bits each time.
      const bool on_cpu = c10::toBackendComponent(key) == c10::BackendComponent::CPUBit;
      SparseKernel kernel{
          op, op.getComputedKernelForDispatchKey(key),
          overloads::describe_foreign_kernel({.name = name + std::string(".sparse"),
                                              .identity = static_cast<unsigned>(key),
                                              .returns_tensors = true,
                                              .may_draw = false,
                                              .is_reproducible = on_cpu})};
      register_for_good(op.operator_name(), key,
                        c10::KernelFunction::makeFromBoxedKernel(c10::BoxedKernel::makeFromFunctor(
                            std::make_unique<SparseProduct>(std::move(kernel)))));
    }
  }
}

}  // namespace dtr::hooks
