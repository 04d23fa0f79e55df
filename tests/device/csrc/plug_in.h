#pragma once

#include <ATen/core/Generator.h>

#include <torch/csrc/distributed/c10d/Backend.hpp>

namespace simulator {

// Devices, streams, events, allocators and generators.
void register_runtime();
void register_kernels();
void register_autocast();

const at::Generator& default_generator(c10::DeviceIndex device);

// A backend with NCCL's rules. `wire` is on Gloo, and carries its data.
c10::intrusive_ptr<c10d::Backend> make_backend(c10::intrusive_ptr<c10d::Backend> wire,
                                               std::chrono::milliseconds timeout);

}  // namespace simulator
