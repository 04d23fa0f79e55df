#pragma once

#include <chrono>
#include <string>
#include <vector>

namespace gloo::rendezvous {

// What c10d's adapter overrides. Only torch's own code ever makes one.
class __attribute__((visibility("default"))) Store {
 public:
  virtual ~Store();
  virtual void set(const std::string&, const std::vector<char>&) = 0;
  virtual std::vector<char> get(const std::string&) = 0;
  virtual void wait(const std::vector<std::string>&) = 0;
  virtual void wait(const std::vector<std::string>&, const std::chrono::milliseconds&) = 0;
};

}  // namespace gloo::rendezvous
