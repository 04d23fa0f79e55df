#pragma once

#include "shardwright/runtime/comm/communicator.h"
#include "shardwright/runtime/data/sample_codec.h"

namespace shardwright {

// Every member's note, in the order of their ranks. It is for a host group, takes a number of
// rounds that is logarithmic in its size, and like any agreement is not recorded.
std::vector<std::string> gather_notes(const Group& group, const std::string& note, const char* use);

// The ranks that balance their samples together. It has process groups of its own, so a background
// thread may use it while a step runs. Failures end in the job's one report.
class SampleExchange {
 public:
  using ProcessGroup = c10::intrusive_ptr<c10d::ProcessGroup>;

  // `ranks` ascend. `control` is on Gloo, and `payload` carries tensors on `device`.
  SampleExchange(std::shared_ptr<Communicator> job, const std::vector<int>& ranks,
                 const ProcessGroup& control, const ProcessGroup& payload, c10::Device device);

  std::vector<std::string> gather(const std::string& note) const;
  // Both maps go by peer. `incoming` has the encoded size of all that each sends here.
  std::map<int, std::vector<DataSample>> deliver(
      const std::map<int, std::vector<DataSample>>& outgoing,
      const std::map<int, int64_t>& incoming) const;
  void close();

 private:
  std::shared_ptr<Communicator> job_;
  // The job's gate would make this thread wait for a step's collectives.
  ConcurrencyLimiter limiter_;
  Group control_;
  Group payload_;
  c10::Device device_;
};

}  // namespace shardwright
