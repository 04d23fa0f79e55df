#define USE_C10D_GLOO

#include <cstdlib>
#include <torch/csrc/distributed/c10d/ProcessGroupGloo.hpp>

#include "shardwright/api/internals.h"

namespace shardwright::api {

c10::intrusive_ptr<c10d::Backend> make_gloo(const c10::intrusive_ptr<c10d::Store>& store, int rank,
                                            int size, std::chrono::milliseconds timeout,
                                            bool is_on_one_host) {
  using Gloo = c10d::ProcessGroupGloo;
  const auto options = Gloo::Options::create(timeout);
  const char* const given = std::getenv("GLOO_SOCKET_IFNAME");
  std::istringstream names(given != nullptr ? given : is_on_one_host ? "lo" : "");
  for (std::string name; std::getline(names, name, ',');)
    options->devices.push_back(Gloo::createDeviceForInterface(name));
  if (options->devices.empty()) options->devices.push_back(Gloo::createDefaultDevice());
  return c10::make_intrusive<Gloo>(store, rank, size, options);
}

}  // namespace shardwright::api
