#include "operators/quirks.h"

#include <initializer_list>
#include <unordered_map>

namespace dtr::operators {
namespace {

using Table = std::unordered_map<std::string_view, Quirks>;

Table make_aten_table() {
  Table table;
  const auto add = [&](Quirks quirks, std::initializer_list<std::string_view> names) {
    for (const std::string_view name : names) table[name] |= quirks;
  };
  add(kTouchesNoData,
      {"_unsafe_view", "unsafe_split", "unsafe_split_with_sizes", "is_same_size", "is_set_to",
       "_has_same_storage_numel", "_assert_tensor_metadata", "_fused_sdp_choice"});
  add(kShapeOnly, {"empty_like", "zeros_like", "ones_like", "full_like", "new_empty",
                   "new_empty_strided", "new_zeros", "new_ones", "new_full"});
  // Their parts take a generator, which lets a replay leave the default one alone.
  add(kDecomposes, {"rand_like", "randn_like", "randint_like"});
  add(kWritesStatistics,
      {"native_batch_norm", "cudnn_batch_norm", "miopen_batch_norm", "batch_norm_update_stats",
       "batch_norm_gather_stats", "batch_norm_gather_stats_with_counts"});
  add(kWritesWorkspace, {"_cudnn_rnn_backward", "miopen_rnn_backward", "mkldnn_rnn_layer_backward",
                         "cudnn_batch_norm_backward", "batch_norm_backward"});
  add(kKeepsArguments, {"set", "record_stream", "_nested_view_from_buffer",
                        "_nested_view_from_jagged", "_nested_get_values", "_sparse_broadcast_to"});
  add(kSetsStorage, {"set"});
  add(kTakesArguments, {"_lazy_clone", "_cudnn_rnn_flatten_weight", "_resize_output"});
  add(kNeverReplay, {"resize", "resize_as", "_cudnn_rnn", "miopen_rnn", "_lstm_mps", "_pin_memory",
                     "_copy_from", "_copy_from_and_resize", "from_file"});
  // In torch 2.11 its default driver starts from uninitialized pivots, which changes the rounding.
  add(kNeverReplay, {"linalg_lstsq"});
  add(kRacyOnThreads | kRacyOnAccelerator,
      {"index_put", "_index_put_impl", "_unsafe_index_put", "put", "index_copy", "max_unpool2d",
       "max_unpool3d", "_unsafe_masked_index_put_accumulate"});
  add(kRacyOnThreads | kAlwaysRacyOnAccelerator, {"as_strided_scatter"});
  add(kRacyOnAccelerator, {"scatter", "scatter_add", "scatter_reduce", "index_add", "cumsum"});
  add(kAlwaysRacyOnAccelerator,
      {"index_reduce", "histc", "bincount", "median", "nanmedian", "kthvalue", "nll_loss2d_forward",
       "logcumsumexp", "_logcumsumexp", "cumprod", "_ctc_loss", "_cudnn_ctc_loss", "put",
       "max_unpool2d", "max_unpool3d"});
  add(kRacyOnAccelerator | kSelects, {"multinomial", "topk"});
  add(kConvolution,
      {"convolution", "_convolution", "cudnn_convolution", "miopen_convolution",
       "cudnn_convolution_transpose", "miopen_convolution_transpose", "convolution_backward",
       "cudnn_convolution_relu", "cudnn_convolution_add_relu"});
  // What is often the first to read a batch, which may be a slice of a large array.
  add(kReadsOnlyViews,
      {"_to_copy", "clone", "cat", "stack", "embedding", "index", "index_select", "gather",
       "native_layer_norm", "native_batch_norm", "native_dropout", "constant_pad_nd"});
  add(kCasts, {"_to_copy"});
  add(kCopies, {"_to_copy", "clone"});
  add(kElementwise | kCopiesInto, {"copy"});
  add(kTreatsRowsApart, {"_fused_adam", "_fused_adamw", "_fused_adagrad", "_fused_sgd",
                         "_amp_foreach_non_finite_check_and_unscale"});
  add(kWritesOnlyScaledGradients, {"_fused_adam", "_fused_adamw", "_fused_adagrad"});
  add(kMakesBlank, {"empty", "empty_strided"});
  add(kSorts, {"sort"});
  add(kBuiltPerThread, {"_scaled_dot_product_cudnn_attention"});
  add(kMatrixProductWork, {"mm", "addmm", "bmm", "baddbmm"});
  add(kConvolutionWork, {"convolution", "convolution_backward"});
  add(kMultiplies, {"mm", "bmm", "mv", "_grouped_mm", "_scaled_mm", "_scaled_mm_v2", "_trilinear",
                    "_scaled_grouped_mm", "mkldnn_rnn_layer", "_weight_norm_interface"});
  add(kAddsToProduct, {"addmm", "baddbmm", "addbmm", "addmv", "_addmm_activation"});
  add(kRacesOnlyInRounding, {"cumsum", "cumprod", "scatter_add", "index_add", "bincount"});
  add(kRacesOnlyAmongValues, {"scatter", "index_put", "_index_put_impl"});
  add(kRacesOnlyOnRepeatedIndices, {"index_copy", "index_put", "_index_put_impl", "scatter"});
  return table;
}

// The custom operators of well-known libraries that are replayed without allow_replay.
//
// A name stands for all of its overloads in all checked releases, which _adapters/releases.py
// lists. Backward operators are left out: they are recorded only under create_graph, and most use
// atomics.
Table make_library_table() {
  Table table;
  const auto add_pure = [&](std::initializer_list<std::string_view> names) {
    for (const std::string_view name : names) table[name] |= kKnownPure;
  };

  // bitsandbytes 0.46 to 0.51. Left out for writes that their CPU kernels do not declare:
  // int8_vectorwise_quant zeroes the outliers of its input and then restores them, and
  // quantize_blockwise overwrites code[0]. On a CPU, gemv_4bit may run a downloaded kernel.
  add_pure({"bitsandbytes::gemm_4bit", "bitsandbytes::dequantize_4bit",
            "bitsandbytes::dequantize_blockwise", "bitsandbytes::int8_linear_matmul",
            "bitsandbytes::int8_mm_dequant", "bitsandbytes::int8_scaled_mm",
            "bitsandbytes::int8_mixed_scaled_mm", "bitsandbytes::int8_double_quant",
            "bitsandbytes::int8_vectorwise_dequant"});

  // torchao 0.18. Triton tunes a kernel once for each key and keeps its choice. Left out because
  // they store scales without a mask, so that partial tiles race: triton_to_mxfp8_dim1, and in 0.14
  // to 0.16 triton_fp8_blockwise_act_quant_lhs and _rhs. quantize_affine and its kin decompose.
  add_pure({"torchao::scaled_int8_mm", "torchao::quantize_affine_float8_non_decomposed",
            "torchao::dequantize_affine_float8_non_decomposed", "torchao::triton_to_mxfp8_dim0",
            "torchao::triton_mxfp8_dequant_dim0", "torchao::triton_mx_block_rearrange",
            "torchao::triton_fp8_gemm_1x128_128x128",
            "torchao::triton_fp8_blockwise_weight_quant_transposed_rhs"});

  // torchvision 0.29. Left out: nms and box_iou_rotated, whose results are small.
  add_pure({"torchvision::roi_align", "torchvision::roi_pool", "torchvision::ps_roi_align",
            "torchvision::ps_roi_pool", "torchvision::deform_conv2d"});

  // flash-attn 2.7, 2.8 and 3; dropout draws from the default generator. Version 4 has no
  // operators.
  add_pure({"flash_attn::_flash_attn_forward", "flash_attn::_flash_attn_varlen_forward",
            "flash_attn::layer_norm_fwd_impl"});
  table["flash_attn_3::fwd"] = kKnownPure | kWritesAttentionBuffers;
  table["flash_attn_3::_flash_attn_forward"] = kKnownPure | kWritesAttentionBuffers;

  // xFormers 0.0.29 to 0.0.36; the last takes its attention from MSLK. These wrappers never give
  // flash-attn 3 the arguments that it writes. Left out, in xformers_python: tiled_matmul_fwd,
  // whose split-k adds with atomics, and the sequence-parallel operators, which communicate.
  add_pure({"xformers_flash::flash_fwd", "xformers_flash3::flash_fwd", "mslk_flash::flash_fwd",
            "mslk_flash3::flash_fwd", "xformers::dual_gemm_silu_identity_mul"});
  return table;
}

Quirks look_up(const Table& table, std::string_view name) {
  const auto found = table.find(name);
  return found == table.end() ? 0 : found->second;
}

// Their operators run on other threads and streams, and declare none of their writes.
bool communicates(std::string_view space) {
  return space.find("c10d") != std::string_view::npos || space == "fsdp" || space == "symm_mem" ||
         space == "_dtensor";
}

Quirks quirks_of_communication(std::string_view name) {
  if (name == "_c10d_functional::wait_tensor") return kAwaitsCollective;
  if (name == "fsdp::all_gather_copy_in") return kOnlyReadsShards;
  for (const char* start :
       {"c10d::allreduce_", "c10d::allgather_", "c10d::_allgather_base_", "c10d::reduce_scatter_",
        "c10d::_reduce_scatter_base_", "c10d::alltoall_", "c10d::recv_"}) {
    if (name.starts_with(start)) return kFillsFirstArgument;
  }
  return kNoQuirk;
}

}  // namespace

Quirks quirks_of(std::string_view name) {
  static const Table& of_aten = *new Table(make_aten_table());
  static const Table& of_libraries = *new Table(make_library_table());
  const std::string_view space = name.substr(0, name.find("::"));
  if (communicates(space) || space == "inductor")
    return kTakesArguments | quirks_of_communication(name);
  if (space != "aten") return look_up(of_libraries, name);
  name.remove_prefix(space.size() + 2);
  if (name.ends_with('_')) name.remove_suffix(1);
  Quirks quirks = look_up(of_aten, name);
  // Many backward kernels add with atomics. They are recorded only under create_graph.
  if (name.find("_backward") != std::string_view::npos) quirks |= kBackward | kRacyOnAccelerator;
  if (name.find("transpose") != std::string_view::npos) quirks |= kTransposed;
  if (name.starts_with("_foreach_")) quirks |= kWorksOnLists | kElementwise;
  // A grouped product chooses its kernel by all of its matrices.
  if (name.starts_with("_foreach_") && name != "_foreach_mm") quirks |= kTreatsRowsApart;
  if (name.starts_with("_scaled_dot_product_")) quirks |= kAttentionWork;
  return quirks;
}

}  // namespace dtr::operators
