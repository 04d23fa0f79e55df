#pragma once

#include <chrono>

// torch has Gloo built in, but ships none of the headers that ProcessGroupGloo.hpp includes. That
// header only points to Gloo's objects, and we call none of its code that uses them.

namespace gloo {
class Context {
 public:
  void setTimeout(std::chrono::milliseconds);
};

namespace transport {
class Device;
class UnboundBuffer;
}  // namespace transport
}  // namespace gloo
