#include "shardwright/bindings/bindings.h"

PYBIND11_MODULE(_C, module) {
  shardwright::bindings::bind_layout(module);
  shardwright::bindings::bind_job(module);
  shardwright::bindings::bind_tensor(module);
  shardwright::bindings::bind_rules(module);
  shardwright::bindings::bind_settings(module);
  shardwright::bindings::bind_step(module);
  shardwright::bindings::bind_loss(module);
  shardwright::bindings::bind_sharding(module);
  shardwright::bindings::bind_parallel(module);
  shardwright::bindings::bind_schedule(module);
  shardwright::bindings::bind_cluster(module);
  shardwright::bindings::bind_planner(module);
  shardwright::bindings::bind_checkpoint(module);
  shardwright::bindings::bind_balance(module);
  shardwright::bindings::bind_spreading(module);
  shardwright::bindings::bind_blocks(module);
}
