#include "runtime/diagnosis/verdict_text.h"

#include <array>

namespace dtr::runtime {
namespace {

struct Description {
  std::string_view name;
  std::string_view remedy;  // "{}" stands for the operator.
};

// docs/limits.md explains each of these to users.
constexpr auto kDescriptions = std::to_array<Description>({
    {"recorded", ""},
    {"after the budget", "Move that code into the block: with dtr.budget(...):"},
    {"paused", "Move that code out of the block: with dtr.paused():"},
    {"graph capture", "Run the step without a CUDA graph."},
    {"gradient", ""},
    {"optimizer update", ""},
    {"tuned convolution", "Set: torch.backends.cudnn.benchmark = False"},
    {"shares storages",
     "{} communicates or keeps its arguments. Wrap the block in torch.utils.checkpoint, or let its "
     "results move off the device: dtr.budget(..., offload=...)"},
    {"hidden state or resizing",
     "{} cannot run twice. Wrap the block in torch.utils.checkpoint, or for an RNN set: "
     "torch.backends.cudnn.enabled = False"},
    {"custom operator", "If it has no side effects, add: dtr.allow_replay(\"{}\")"},
    {"opaque argument", "{} takes an object that may change. Pass it only tensors and numbers."},
    {"not reproducible",
     "{} may give other bits each time. Try torch.use_deterministic_algorithms(True), or give up "
     "the same bits with: dtr.budget(..., replay_nondeterministic=True)"},
    {"below min_bytes", "Lower it: dtr.budget(..., min_bytes=64)"},
    {"special tensor",
     "{} reads or returns a tensor that is not plainly dense. Wrap the block in "
     "torch.utils.checkpoint."},
    {"argument on another device",
     "Move the inputs of {} to the device before the step: x.to(device)"},
    {"input written by a graph",
     "Compute from a copy of the CUDA graph's output: dtr.pin(y := x.clone())"},
    {"writes a plain tensor",
     "{} writes a tensor that cannot be evicted. Use its form that returns a new tensor."},
    {"shared input", "Read a private copy of the NumPy or shared tensor: dtr.pin(x := x.clone())"},
    {"large input",
     "The result of {} is small beside an input that a replay would have to check. To move it off "
     "the device, use: dtr.budget(..., offload=...)"},
    {"no room to copy an input", "Raise the limit a little."},
    {"kernel short of memory", "Leave the device more room, with a lower limit."},
    {"resized argument", "Give {} an out= tensor of the right size."},
    {"input written meanwhile", "Give the thread that writes the input of {} a copy of its own."},
    {"address taken",
     "Code there reads a tensor's pointer, as data_ptr(), numpy() and tolist() do. If that is in a "
     "torch.autograd.Function, add: dtr.allow_replay(ThatFunction)"},
    {"leaves a sharded block",
     "FSDP2 has freed the weights that made it, so it stays, as under checkpointing. Let the block "
     "store and return no more than it must: model(..., use_cache=False)"},
    {"kept", "Remove the dtr.pin() if it is not needed."},
    {"kept",
     "Its inputs were freed before the backward pass, as FSDP1 does with weights. Use FSDP2, "
     "whose gathers torch_dtr follows: torch.distributed.fsdp.fully_shard(block)"},
    {"kept",
     "A collective, another thread or another stream used it, or its inputs were overwritten or "
     "took more memory than it does. Pass offload= for what a collective returns. Drop a result "
     "of an earlier step before the weights change: del outputs"},
    {"kept",
     "A weight that it was computed from has been overwritten. Drop a result of an earlier step "
     "before the weights change: del outputs"},
    {"copy of an input",
     "An input was overwritten, freed or shared, so recomputing needs its old bytes. Change it "
     "only after backward(), or read a private copy: dtr.pin(x := x.clone()). For FSDP1's weights, "
     "use FSDP2: torch.distributed.fsdp.fully_shard(block)"},
    {"DDP's buckets",
     "DDP keeps a copy of all gradients, which cannot be offloaded. Train fewer weights, as with "
     "LoRA, or use FSDP2: torch.distributed.fsdp.fully_shard(block)"},
    {"shards",
     "FSDP2's shards of the weights and their gradients stay, as do those of tensor parallelism. "
     "Use more ranks, or let FSDP2 move them: fully_shard(block, "
     "offload_policy=CPUOffloadPolicy())"},
});
static_assert(kDescriptions.size() == static_cast<std::size_t>(Verdict::kShard) + 1);

const Description& description_of(Verdict verdict) {
  return kDescriptions[static_cast<std::size_t>(verdict)];
}

}  // namespace

std::string_view describe(Verdict verdict) { return description_of(verdict).name; }

bool names_operator(Verdict verdict) {
  return description_of(verdict).remedy.find("{}") != std::string_view::npos;
}

std::string remedy(Verdict verdict, std::string_view op) {
  std::string text(description_of(verdict).remedy);
  // Without its overload, as allow_replay takes it.
  if (names_operator(verdict)) text.replace(text.find("{}"), 2, op.substr(0, op.find('.')));
  return text;
}

}  // namespace dtr::runtime
