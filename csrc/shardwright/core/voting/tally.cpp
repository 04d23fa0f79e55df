#include "shardwright/core/voting/tally.h"

#include <algorithm>
#include <cstring>
#include <functional>
#include <iterator>
#include <stdexcept>

namespace shardwright {
namespace {

struct MessageHeader {
  uint64_t size = 0;
  uint64_t key = 0;
  int64_t failed_rank = -1;
  int64_t failure_count = 0;
  uint64_t gathered_count = 0;
};

struct ComparedEntry {
  int64_t value = 0;
  int32_t is_given = 0;
  int32_t differs = 0;
};

template <typename List>
void append_list(std::string& message, const List& list) {
  const uint64_t count = list.size();
  message.append(reinterpret_cast<const char*>(&count), sizeof(count));
  if (count > 0)
    message.append(reinterpret_cast<const char*>(list.data()), count * sizeof(list[0]));
}

void read_bytes(std::string_view& message, void* target, size_t size) {
  if (size > message.size()) throw std::runtime_error("an agreement's message is cut short");
  if (size > 0) std::memcpy(target, message.data(), size);
  message.remove_prefix(size);
}

template <typename List>
void read_list(std::string_view& message, List& list) {
  uint64_t count = 0;
  read_bytes(message, &count, sizeof(count));
  list.resize(std::min<uint64_t>(count, message.size()));
  read_bytes(message, list.data(), count * sizeof(list[0]));
}

std::string encode_outcome(uint64_t key, const Outcome& outcome,
                           const std::vector<int64_t>& sums_before) {
  std::string message;
  message.reserve(kMessageHeadBytes + outcome.flags.size() + outcome.text.size());
  message.resize(sizeof(MessageHeader));
  append_list(message, outcome.flags);
  append_list(message, outcome.sums);
  append_list(message, outcome.maxima);
  append_list(message, sums_before);
  std::vector<ComparedEntry> compared(outcome.compared.size());
  for (size_t index = 0; index < compared.size(); ++index) {
    const std::optional<int64_t> given = outcome.compared[index];
    compared[index] = {given.value_or(0), given ? 1 : 0, outcome.differs[index] ? 1 : 0};
  }
  append_list(message, compared);
  if (outcome.failure) append_list(message, *outcome.failure);
  for (const std::string& entry : outcome.gathered) append_list(message, entry);
  append_list(message, outcome.text);
  message.resize(std::max(message.size(), kMessageHeadBytes));
  const MessageHeader header{message.size(), key, outcome.failed_rank, outcome.failure_count,
                             outcome.gathered.size()};
  std::memcpy(message.data(), &header, sizeof(header));
  return message;
}

Outcome decode_outcome(uint64_t key, std::string_view message) {
  MessageHeader header;
  read_bytes(message, &header, sizeof(header));
  if (header.key != key) throw std::runtime_error("ranks are in different agreements");
  Outcome outcome;
  outcome.failed_rank = static_cast<int>(header.failed_rank);
  outcome.failure_count = header.failure_count;
  read_list(message, outcome.flags);
  read_list(message, outcome.sums);
  read_list(message, outcome.maxima);
  read_list(message, outcome.sums_before);
  std::vector<ComparedEntry> compared;
  read_list(message, compared);
  for (const auto& [value, is_given, differs] : compared) {
    outcome.compared.push_back(is_given != 0 ? std::optional(value) : std::nullopt);
    outcome.differs.push_back(differs != 0);
  }
  if (header.failure_count > 0) read_list(message, outcome.failure.emplace());
  for (uint64_t index = 0; index < header.gathered_count; ++index)
    read_list(message, outcome.gathered.emplace_back());
  read_list(message, outcome.text);
  return outcome;
}

template <typename Value, typename Join>
void join_lists(std::vector<Value>& joined, std::vector<Value> other, const Join& join) {
  const size_t size = std::max(joined.size(), other.size());
  joined.resize(size);
  other.resize(size);
  std::ranges::transform(joined, other, joined.begin(), join);
}

void join_compared(Outcome& joined, const Outcome& other) {
  joined.compared.resize(std::max(joined.compared.size(), other.compared.size()));
  joined.differs.resize(joined.compared.size());
  for (size_t index = 0; index < other.compared.size(); ++index) {
    std::optional<int64_t>& first = joined.compared[index];
    if (!first) first = other.compared[index];
    if (other.differs[index] || (other.compared[index] && other.compared[index] != first))
      joined.differs[index] = true;
  }
}

int64_t wrapping_sum(int64_t first, int64_t second) {
  return static_cast<int64_t>(static_cast<uint64_t>(first) + static_cast<uint64_t>(second));
}

}  // namespace

size_t message_size(std::string_view head) {
  MessageHeader header;
  read_bytes(head, &header, sizeof(header));
  return header.size;
}

Tally::Tally(int rank, uint64_t key, Vote vote) : key_(key), joined_{std::move(vote)} {
  joined_.differs.resize(joined_.compared.size());
  if (!joined_.failure) return;
  joined_.failed_rank = rank;
  joined_.failure_count = 1;
}

void Tally::add_child(std::string_view message) {
  Outcome child = decode_outcome(key_, message);
  sums_before_children_.push_back(joined_.sums);
  join_lists(joined_.flags, std::move(child.flags), std::bit_or<uint8_t>());
  join_lists(joined_.sums, std::move(child.sums), wrapping_sum);
  join_lists(joined_.maxima, std::move(child.maxima), std::ranges::max);
  join_compared(joined_, child);
  if (joined_.text.empty()) joined_.text = std::move(child.text);
  if (!joined_.failure) {
    joined_.failure = std::move(child.failure);
    joined_.failed_rank = child.failed_rank;
  }
  joined_.failure_count += child.failure_count;
  std::ranges::move(child.gathered, std::back_inserter(joined_.gathered));
}

std::string Tally::message_to_parent() const { return encode_outcome(key_, joined_, {}); }

void Tally::hear_from_parent(std::string_view message) { joined_ = decode_outcome(key_, message); }

std::string Tally::message_to_child(size_t index) const {
  std::vector<int64_t> sums_before = joined_.sums_before;
  join_lists(sums_before, sums_before_children_[index], wrapping_sum);
  return encode_outcome(key_, joined_, sums_before);
}

Outcome Tally::take_outcome() {
  joined_.sums_before.resize(joined_.sums.size());
  return std::move(joined_);
}

}  // namespace shardwright
