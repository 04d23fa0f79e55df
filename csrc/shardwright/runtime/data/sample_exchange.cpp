#include "shardwright/runtime/data/sample_exchange.h"

#include <ATen/Functions.h>

#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

#include "shardwright/runtime/comm/purpose.h"

namespace shardwright {

SampleExchange::SampleExchange(std::shared_ptr<Communicator> job, const std::vector<int>& ranks,
                               const c10::intrusive_ptr<c10d::ProcessGroup>& process_group,
                               c10::Device device)
    : job_(std::move(job)),
      group_(ranks, transport_over(ranks, process_group),
             {job_->rank(), job_->network(), job_->monitor(), limiter_}),
      device_(device) {}

std::map<int, std::vector<DataSample>> SampleExchange::deliver(
    const std::map<int, std::vector<DataSample>>& outgoing,
    const std::map<int, int64_t>& incoming) const {
  const PurposeScope purpose({"BalancedLoader"});
  const at::Tensor like = at::empty({0}, at::dtype(at::kByte).device(device_));
  std::vector<Message> sent;
  sent.reserve(outgoing.size());
  for (const auto& [peer, samples] : outgoing)
    sent.push_back({peer, encode_samples(samples).to(device_)});
  std::vector<Message> received;
  received.reserve(incoming.size());
  for (const auto& [peer, bytes] : incoming) received.push_back({peer, like.new_empty({bytes})});
  group_.exchange("all_to_all", sent, received, like);
  std::map<int, std::vector<DataSample>> samples;
  for (const auto& [peer, data] : received) samples[peer] = decode_samples(data.cpu());
  return samples;
}

}  // namespace shardwright
