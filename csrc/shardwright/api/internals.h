#pragma once

#include "shardwright/runtime/comm/device_mesh.h"
#include "shardwright/shardwright.h"

namespace shardwright::api {

// What the public classes keep from users.
struct Internals {
  static const std::shared_ptr<Communicator>& of(const Job& job) { return job.communicator_; }
  static const DeviceMesh& of(const Mesh& mesh) { return *mesh.mesh_; }
};

// Fails unless it has just one axis.
const DeviceMesh& line_of(const Mesh& mesh, const char* use);

// Those below `model` whose names fit the pattern. Fails if there are none.
std::vector<std::shared_ptr<torch::nn::Module>> modules_matching(const torch::nn::Module& model,
                                                                 const std::string& pattern);

// Fails if two parameters are tied through their memory alone, which moving them would undo.
void expect_own_memory(const torch::nn::Module& model);

// On the interface that GLOO_SOCKET_IFNAME names, or else on loopback if `is_on_one_host`.
c10::intrusive_ptr<c10d::Backend> make_gloo(const c10::intrusive_ptr<c10d::Store>& store, int rank,
                                            int size, std::chrono::milliseconds timeout,
                                            bool is_on_one_host);

}  // namespace shardwright::api
