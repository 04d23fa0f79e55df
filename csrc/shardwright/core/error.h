#pragma once

#include <cstdint>
#include <sstream>
#include <stdexcept>
#include <string>
#include <vector>

namespace shardwright {

// A request that cannot be met as given. Python sees a ValueError.
class Error : public std::invalid_argument {
 public:
  using std::invalid_argument::invalid_argument;
};

template <typename... Pieces>
std::string concatenate(const Pieces&... pieces) {
  std::ostringstream text;
  (text << ... << pieces);
  return text.str();
}

// "[2, 3]"
template <typename Values>
std::string bracketed(const Values& values) {
  std::ostringstream text;
  const char* separator = "";
  for (const auto& value : values) {
    text << separator << value;
    separator = ", ";
  }
  return "[" + text.str() + "]";
}

template <typename... Pieces>
[[noreturn]] void fail(const Pieces&... pieces) {
  throw Error(concatenate(pieces...));
}

}  // namespace shardwright
