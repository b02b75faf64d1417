#include "checkpoint_tensor/fingerprint.h"

#include <ATen/ops/cat.h>

#include <array>

#include "checkpoint_tensor/digest.h"
#include "device/raw_tensor.h"

namespace dtr::checkpoint_tensor {
namespace {

constexpr Bytes kSampledBytes = 256;
constexpr Bytes kWord = sizeof(std::int64_t);
// Words are added up in so many columns. A prime, so that exchanging a tensor's rows shows too.
constexpr Bytes kColumns = 1021;
// CUDA takes a workspace of many MiB for a sum of few long columns. So a larger input is first
// added up in wider rows, of so many lines each.
constexpr Bytes kMostBytesInOneSum = Bytes{4} << 20;
constexpr Bytes kLinesSideBySide = 63;

// An odd stride meets each byte of a number in turn.
Bytes stride_of_sample(const Coverage& coverage) {
  return (coverage.range.size() / kSampledBytes - 1) | 1;
}

}  // namespace

std::size_t hash_on_host(const void* data, const Coverage& coverage) {
  const char* first = static_cast<const char*>(data) + coverage.range.begin;
  if (!coverage.is_sample) return digest({first, static_cast<std::size_t>(coverage.range.size())});
  std::array<char, kSampledBytes> sample{};
  const Bytes stride = stride_of_sample(coverage);
  for (Bytes i = 0; i < kSampledBytes; ++i) sample[i] = first[i * stride];
  return digest({sample.data(), sample.size()});
}

Bytes append_parts(std::vector<at::Tensor>& parts, const void* data, const Coverage& coverage,
                   c10::Device device) {
  const char* first = static_cast<const char*>(data) + coverage.range.begin;
  Bytes rest = coverage.range.size();
  if (coverage.is_sample) {
    const Bytes stride = stride_of_sample(coverage);
    parts.emplace_back(device::borrow_tensor(first, device, c10::kByte, {kSampledBytes}, {stride}));
    return kSampledBytes;
  }
  Bytes size = 0;
  const auto append_as_they_are = [&](Bytes bytes) {
    if (bytes > 0) parts.emplace_back(device::borrow_bytes(first, bytes, device));
    first += bytes;
    rest -= bytes;
    size += bytes;
  };
  const auto append_sums = [&](Bytes lines) {
    const Bytes width = lines * kColumns;
    if (rest < width * kWord) return;
    // In an even number of rows, a change of every double's sign would cancel out.
    const Bytes rows = (rest / (width * kWord) - 1) | 1;
    const at::Tensor words =
        device::borrow_tensor(first, device, c10::kLong, {rows, width}, {width, 1});
    const at::Tensor sums = words.sum(0);
    parts.push_back((lines > 1 ? sums.view({lines, kColumns}).sum(0) : sums).view(c10::kByte));
    first += rows * width * kWord;
    rest -= rows * width * kWord;
    size += kColumns * kWord;
  };
  if (!coverage.is_viewed()) {
    append_as_they_are((kWord - reinterpret_cast<Bytes>(first) % kWord) % kWord);
    if (rest > kMostBytesInOneSum) append_sums(kLinesSideBySide);
    append_sums(1);
  }
  append_as_they_are(rest);
  return size;
}

at::Tensor join_parts(std::span<const at::Tensor> parts) {
  return at::cat(at::TensorList(parts.data(), parts.size()));
}

}  // namespace dtr::checkpoint_tensor
