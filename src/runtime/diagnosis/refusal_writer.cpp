#include "runtime/diagnosis/refusal_writer.h"

#include "runtime/scope/updates.h"

#include <dtr/errors.h>

#include "checkpoint_tensor/kernel_scope.h"
#include "engine/sizes.h"
#include "explanation/summary.h"

namespace dtr::runtime {
namespace {

using checkpoint_tensor::KernelScope;
using engine::format_size;

std::exception_ptr (*make_refusal)(std::string, Explanation) = [](std::string message,
                                                                  Explanation explanation) {
  return std::make_exception_ptr(BudgetExceeded(std::move(message), std::move(explanation)));
};

// The batch-size finders of accelerate and Lightning know an out-of-memory error only by its words.
const char* words_for_finders(c10::Device device) {
  return device.is_cuda() ? "CUDA out of memory." : "DefaultCPUAllocator: can't allocate memory.";
}

}  // namespace

void set_refusal_hook(std::exception_ptr (*make)(std::string, Explanation)) { make_refusal = make; }

void RefusalWriter::warn(const Shortage& shortage) {
  Draft warning = draft(shortage, /*is_of_update=*/false);
  const std::string advice = advise(warning);
  TORCH_WARN("torch_dtr: ", warning.reason, ". Going over the limit, as strict=False allows. ",
             advice, "\n", explanation::format(warning.explanation));
}

std::exception_ptr RefusalWriter::make_error(const Shortage& shortage) {
  return finish(draft(shortage, shortage.cause == Shortage::Cause::kUpdate));
}

std::exception_ptr RefusalWriter::make_error_after_update(Bytes needed_bytes) {
  put_off_.needs.least = std::max(put_off_.needs.least, needed_bytes);
  const std::string_view list = name_of_list_update();
  put_off_.reason +=
      c10::str(". This was in ", list.empty() ? "an optimizer's update" : list,
               ", which has been finished above the limit: all of its ",
               list.empty() ? "weights" : "tensors",
               " are updated, so do not repeat it, and go on with what follows it in your loop");
  return finish(std::exchange(put_off_, {}));
}

RefusalWriter::Draft RefusalWriter::draft(const Shortage& shortage, bool is_of_update) const {
  const Snapshot now = census_.take();
  Explanation explanation = census_.explain(now, now.in_use, *scopes_.governing());
  explanation.requested_bytes = shortage.bytes;
  return {describe(shortage), std::move(explanation),
          advisor_.estimate(now, {.settings = scopes_.settings(),
                                  .request = shortage.bytes,
                                  .recomputable = engine_.residency().recomputable_bytes(),
                                  .phase = steps_.phase(),
                                  .is_of_update = is_of_update})};
}

std::string RefusalWriter::describe(const Shortage& shortage) const {
  const std::string limit = format_size(scopes_.settings().limit);
  if (shortage.cause == Shortage::Cause::kThrashing) {
    return c10::str("the limit of ", limit, " on ", device_.id(), " causes thrashing: when ",
                    shortage.op,
                    " was due to run again, recomputation had made the step more than ",
                    scopes_.settings().max_slowdown, " times slower (max_slowdown), with ",
                    format_size(device_.bytes_in_use() - engine_.resident_bytes()),
                    " taken by tensors that cannot be recomputed");
  }
  if (shortage.cause == Shortage::Cause::kUpdate) {
    const std::string_view list = name_of_list_update();
    return c10::str(list.empty() ? "the optimizer's update" : list, " needs at least ",
                    format_size(shortage.bytes), " more on ", device_.id(), ", but the limit is ",
                    limit, ". It has not begun, so ",
                    list.empty() ? "the weights and the optimizer" : "its tensors",
                    " are as they were");
  }
  return c10::str(
      shortage.op.empty() ? "a new tensor" : shortage.op, " needs ", format_size(shortage.bytes),
      " on ", device_.id(),
      shortage.op.empty() && !KernelScope::active() ? ", for torch.empty or the like" : "",
      ", but the limit is ", limit,
      " and nothing is left to evict: what is in use cannot be recomputed, or is being read");
}

std::string RefusalWriter::describe_obstacles_to_offloading() const {
  const auto& destination = scopes_.settings().offloading.destination;
  const Bytes limit = scopes_.settings().offloading.limit;
  if (!destination) return {};
  std::string text;
  const bool has_stayed = std::ranges::any_of(engine_.values(), [&](const engine::Value* value) {
    return value->offloading.rank && !engine_.residency().can_evict(*value);
  });
  if (!offloader_.last_failure().empty()) {
    text = c10::str(" Offloading to ", destination->describe(),
                    " has failed: ", offloader_.last_failure(), ".");
  } else if (has_stayed) {
    text = c10::str(" The offload_limit of ", format_size(limit), " has been reached.");
  }
  if (!text.empty()) text += " " + destination->name_another();
  const auto add = [&](Bytes bytes, const char* why) {
    if (bytes > 0) text += c10::str(" Of what may be offloaded, ", engine::format_size(bytes), why);
  };
  const Offloadables::LeftPlain left = offloadables_->count_left_plain();
  add(left.for_good, " must stay, as it is pinned, or a graph or an operator goes on using it.");
  add(left.by_threads,
      " must stay, as a thread that has read it is still running: let that thread end, or give it "
      "copies.");
  add(left.shared,
      " must stay, as other tensors share its memory: drop any older state_dict(), view or array "
      "of it.");
  add(left.addressed,
      " must stay, as data_ptr() or an extension has taken its address: call offload() again once "
      "nothing uses that address.");
  add(left.until_loans_end,
      " must stay until the next call of a model, optimizer step or budget, as it was read without "
      "an operator or has new data.");
  return text;
}

std::string RefusalWriter::advise(Draft& draft) {
  Advisor::Advice advice = advisor_.advise(
      draft.needs, {.settings = scopes_.settings(),
                    .capacity = device_.id().is_meta() ? engine::kNoLimit : device_.capacity(),
                    .is_accelerator = device_.current_stream().has_value(),
                    .has_recomputed = slowdown_.lost() > 0});
  draft.explanation.suggested_limit_bytes = advice.limit;
  return std::move(advice.text);
}

std::exception_ptr RefusalWriter::finish(Draft draft) {
  const std::string advice = advise(draft);
  const bool intercepted =
      c10::impl::tls_is_dispatch_key_included(checkpoint_tensor::kDispatchKey) ||
      KernelScope::active();
  std::string message = c10::str(
      "torch_dtr: ", draft.reason, ". ", advice, describe_obstacles_to_offloading(),
      intercepted
          ? ""
          : " Nothing that this thread computes can be evicted until it opens a budget of its own.",
      "\n", explanation::format(draft.explanation),
      "\n(For batch-size finders: ", words_for_finders(device_.id()), ")");
  return make_refusal(std::move(message), std::move(draft.explanation));
}

}  // namespace dtr::runtime
