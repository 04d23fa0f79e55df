#pragma once

#include "shardwright/runtime/comm/communicator.h"
#include "shardwright/runtime/data/sample_codec.h"

namespace shardwright {

// Moves samples among the ranks that balance together. It has a process group of its own, so a
// background thread may use it while a step runs. Failures end in the job's one report.
class SampleExchange {
 public:
  // `ranks` ascend, and `process_group` carries tensors on `device`.
  SampleExchange(std::shared_ptr<Communicator> job, const std::vector<int>& ranks,
                 const c10::intrusive_ptr<c10d::ProcessGroup>& process_group, c10::Device device);

  // Sends `outgoing`, and returns what has arrived. The maps go by peer, and `incoming` has the
  // encoded size of all that each sends here.
  std::map<int, std::vector<DataSample>> deliver(
      const std::map<int, std::vector<DataSample>>& outgoing,
      const std::map<int, int64_t>& incoming) const;
  void close() { group_.close(); }

 private:
  std::shared_ptr<Communicator> job_;
  // The job's limiter would make this thread wait for a step's collectives.
  ConcurrencyLimiter limiter_;
  Group group_;
  c10::Device device_;
};

}  // namespace shardwright
