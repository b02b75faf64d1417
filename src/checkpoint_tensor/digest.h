// A hash of a tensor's bytes on the host, by which a change to them shows.
#pragma once

#include <array>
#include <bit>
#include <cstdint>
#include <cstring>
#include <string_view>

namespace dtr::checkpoint_tensor {

// std::hash mixes one word after another, which is several times slower than memory. So long data
// is first folded into lanes that do not wait for each other.
inline std::size_t digest(std::string_view bytes) {
  // Each step of a lane can be undone, so no change to a single word is lost.
  constexpr std::uint64_t kOddFactor = 0x9E37'79B9'7F4A'7C15;
  constexpr int kRotation = 29;
  constexpr std::size_t kLanes = 8;
  using Words = std::array<std::uint64_t, kLanes>;

  const std::hash<std::string_view> hash;
  Words lanes{bytes.size() * kOddFactor};
  for (; bytes.size() >= sizeof(Words); bytes.remove_prefix(sizeof(Words))) {
    for (std::size_t i = 0; i < kLanes; ++i) {
      std::uint64_t word = 0;
      std::memcpy(&word, bytes.data() + i * sizeof(word), sizeof(word));
      lanes[i] = std::rotl((lanes[i] ^ word) * kOddFactor, kRotation) * kOddFactor;
    }
  }
  lanes[0] = lanes[0] * kOddFactor + hash(bytes);
  return hash({reinterpret_cast<const char*>(lanes.data()), sizeof(lanes)});
}

}  // namespace dtr::checkpoint_tensor
