#include "shardwright/runtime/data/sample_exchange.h"

#include <ATen/Functions.h>

#include <numeric>

#include "shardwright/runtime/comm/purpose.h"
#include "shardwright/runtime/comm/record.h"

namespace shardwright {

// Each member fills its own part of a buffer of zeros, so that uniting the bits gathers them.
std::vector<std::string> gather_notes(const Group& group, const std::string& note,
                                      const char* use) {
  Shape ends(group.size());
  ends[group.own_index()] = std::ssize(note);
  group.unite({reinterpret_cast<uint8_t*>(ends.data()), ends.size() * sizeof(int64_t)}, use);
  std::partial_sum(ends.begin(), ends.end(), ends.begin());
  std::vector<uint8_t> joined(ends.back());
  std::ranges::copy(note, joined.begin() + ends[group.own_index()] - std::ssize(note));
  if (!joined.empty()) group.unite(joined, use);
  std::vector<std::string> notes;
  notes.reserve(ends.size());
  int64_t begin = 0;
  for (const int64_t end : ends)
    notes.emplace_back(joined.begin() + std::exchange(begin, end), joined.begin() + end);
  return notes;
}

SampleExchange::SampleExchange(std::shared_ptr<Communicator> job, const std::vector<int>& ranks,
                               const ProcessGroup& control, const ProcessGroup& payload,
                               c10::Device device)
    : job_(std::move(job)),
      control_(ranks, control, {job_->rank(), job_->network(), job_->monitor(), limiter_}),
      payload_(ranks, payload, {job_->rank(), job_->network(), job_->monitor(), limiter_}),
      device_(device) {}

std::vector<std::string> SampleExchange::gather(const std::string& note) const {
  announce_collective("all_gather", control_.ranks(), std::ssize(note) * control_.size());
  return gather_notes(control_, note, "the lengths of the next samples");
}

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
  payload_.exchange("all_to_all", sent, received, like);
  std::map<int, std::vector<DataSample>> samples;
  for (const auto& [peer, data] : received) samples[peer] = decode_samples(data.cpu());
  return samples;
}

void SampleExchange::close() {
  control_.close();
  payload_.close();
}

}  // namespace shardwright
