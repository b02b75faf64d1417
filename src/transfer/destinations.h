// The kinds of destination, for open_destination.
#pragma once

#include <filesystem>

#include "transfer/destination.h"

namespace dtr::transfer {

std::shared_ptr<Destination> make_host(c10::Device accelerator);
std::shared_ptr<Destination> make_folder(const std::filesystem::path& folder, c10::Device device);

}  // namespace dtr::transfer
