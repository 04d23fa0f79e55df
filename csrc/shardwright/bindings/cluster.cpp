// A cluster's figures, under the names that cluster files use.

#include "shardwright/core/cost/cluster.h"

#include "shardwright/bindings/bindings.h"

namespace shardwright::bindings {

void bind_cluster(py::module_& module) {
  py::class_<Device>(module, "Device")
      .def(py::init<>())
      .def_readwrite("memory_bytes", &Device::memory_bytes)
      .def_readwrite("fp32_flops_per_second", &Device::fp32_flops_per_second)
      .def_readwrite("bf16_flops_per_second", &Device::bf16_flops_per_second)
      .def_readwrite("fp8_speedup", &Device::fp8_speedup)
      .def_readwrite("product_bytes_per_second", &Device::product_bytes_per_second)
      .def_readwrite("wave_elements", &Device::wave_elements)
      .def_readwrite("attention_efficiency", &Device::attention_efficiency)
      .def_readwrite("attention_block", &Device::attention_block)
      .def_readwrite("memory_bytes_per_second", &Device::memory_bytes_per_second)
      .def_readwrite("cache_bytes", &Device::cache_bytes)
      .def_readwrite("cache_bytes_per_second", &Device::cache_bytes_per_second)
      .def_readwrite("seconds_per_kernel", &Device::seconds_per_kernel)
      .def_readwrite("offload_bytes_per_second", &Device::offload_bytes_per_second);
  py::class_<Software>(module, "Software")
      .def(py::init<>())
      .def_readwrite("seconds_per_operator", &Software::seconds_per_operator)
      .def_readwrite("seconds_per_dispatch", &Software::seconds_per_dispatch)
      .def_readwrite("seconds_per_collective", &Software::seconds_per_collective)
      .def_readwrite("seconds_per_parameter", &Software::seconds_per_parameter)
      .def_readwrite("seconds_per_gather", &Software::seconds_per_gather)
      .def_readwrite("seconds_per_action", &Software::seconds_per_action)
      .def_readwrite("seconds_per_step", &Software::seconds_per_step)
      .def_readwrite("optimizer_passes", &Software::optimizer_passes)
      .def_readwrite("overlap", &Software::overlap)
      .def_readwrite("reserved_bytes", &Software::reserved_bytes)
      .def_readwrite("allocator_factor", &Software::allocator_factor)
      .def_readwrite("fuses_operators", &Software::fuses_operators)
      .def_readwrite("regathers_inputs", &Software::regathers_inputs)
      .def_readwrite("kept_factor", &Software::kept_factor)
      .def_readwrite("replays_whole_blocks", &Software::replays_whole_blocks)
      .def_readwrite("overlaps_all_sums", &Software::overlaps_all_sums)
      .def_readwrite("splits_transfers", &Software::splits_transfers)
      .def_readwrite("accumulates_in_products", &Software::accumulates_in_products)
      .def_readwrite("keeps_ring_order", &Software::keeps_ring_order)
      .def_readwrite("holds_logits", &Software::holds_logits)
      .def_readwrite("shares_casts", &Software::shares_casts)
      .def_readwrite("overlaps_tensor_traffic", &Software::overlaps_tensor_traffic)
      .def_readwrite("overlaps_expert_traffic", &Software::overlaps_expert_traffic)
      .def_readwrite("expert_traffic_factor", &Software::expert_traffic_factor);
  // Each level is its ranks, its latency and its rate.
  using Levels = std::vector<std::tuple<int, double, double>>;
  py::class_<Cluster>(module, "Cluster")
      .def_readonly("software", &Cluster::software)
      .def(py::init([](const Device& device, const Software& software, const Levels& levels,
                       bool has_all_to_all) {
        Cluster cluster{device, {{}, has_all_to_all}, software};
        for (const auto& [ranks, latency, rate] : levels)
          cluster.network.levels.push_back({ranks, {latency, rate}});
        if (levels.empty()) throw std::invalid_argument("a cluster needs a network");
        return cluster;
      }));
}

}  // namespace shardwright::bindings
