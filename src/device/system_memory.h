#pragma once

#include <filesystem>

#include "engine/types.h"

namespace dtr::device {

// What this process could still allocate: the least that the machine and each of its control groups
// have left, counting the file cache as free. `root` is where /proc and /sys are.
engine::Bytes available_system_memory(const std::filesystem::path& root = "/");
// The same if nothing were in use.
engine::Bytes total_system_memory(const std::filesystem::path& root = "/");

}  // namespace dtr::device
