#include "logger/format.h"

#include <nlohmann/json.hpp>

namespace dtr::logger {
namespace {

std::string dump(std::string_view text, bool ascii_only) {
  return nlohmann::json(text).dump(-1, ' ', ascii_only, nlohmann::json::error_handler_t::replace);
}

}  // namespace

std::string to_json_string(std::string_view text) { return dump(text, false); }

std::string excerpt(std::string_view text) {
  constexpr std::size_t kLength = 80;
  return dump(text.substr(0, kLength), true) + (text.size() > kLength ? "..." : "");
}

}  // namespace dtr::logger
