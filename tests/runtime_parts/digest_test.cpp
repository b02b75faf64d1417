#include "checkpoint_tensor/digest.h"

#include <catch2/catch.hpp>
#include <set>
#include <string>

namespace dtr::checkpoint_tensor {
namespace {

TEST_CASE("a digest shows a change of any one bit, and of the length") {
  std::set<std::size_t> digests;
  std::size_t count = 0;
  for (const std::size_t size : {0, 1, 63, 64, 65, 128, 200}) {
    const std::string zeros(size, '\0');
    digests.insert(digest(zeros));
    for (std::size_t bit = 0; bit < 8 * size; ++bit) {
      std::string changed = zeros;
      changed[bit / 8] = static_cast<char>(1 << (bit % 8));
      digests.insert(digest(changed));
    }
    count += 1 + 8 * size;
  }
  CHECK(digests.size() == count);
}

TEST_CASE("a digest shows two floats that change their signs or their places") {
  constexpr std::size_t kFloats = 70;
  using Floats = std::array<float, kFloats>;
  Floats original{};
  for (std::size_t i = 0; i < kFloats; ++i) original[i] = static_cast<float>(i + 1);
  std::set<std::size_t> digests;
  const auto add = [&](const Floats& floats) {
    digests.insert(digest({reinterpret_cast<const char*>(floats.data()), sizeof(floats)}));
  };
  add(original);
  for (std::size_t i = 0; i < kFloats; ++i) {
    for (std::size_t j = 0; j < i; ++j) {
      Floats negated = original;
      negated[i] *= -1;
      negated[j] *= -1;
      add(negated);
      Floats exchanged = original;
      std::swap(exchanged[i], exchanged[j]);
      add(exchanged);
    }
  }
  CHECK(digests.size() == 1 + kFloats * (kFloats - 1));
}

}  // namespace
}  // namespace dtr::checkpoint_tensor
