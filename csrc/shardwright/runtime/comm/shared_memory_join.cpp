// How the members of a Gloo group find their neighbours, and come to share memory with them.

#include <ATen/Functions.h>
#include <sched.h>

#include <map>

#include "shardwright/runtime/comm/shared_memory.h"
#include "shardwright/runtime/comm/tags.h"

namespace shardwright {
namespace {

// By member. It takes messages, because the program may be using the group's collectives.
template <typename Note>
std::vector<Note> notes_of_all(c10d::Backend& gloo, const Note& own) {
  std::vector<Note> notes(gloo.getSize(), own);
  const auto pass = [&](bool sends, int peer, std::span<Note> some) {
    std::vector tensors{
        at::from_blob(some.data(), {static_cast<int64_t>(some.size_bytes())}, at::kByte)};
    (sends ? gloo.send(tensors, peer, kJoiningTag) : gloo.recv(tensors, peer, kJoiningTag))->wait();
  };
  if (gloo.getRank() > 0) {
    pass(true, 0, std::span(notes).first(1));
    pass(false, 0, notes);
    return notes;
  }
  for (int member = 1; member < gloo.getSize(); ++member)
    pass(false, member, std::span(notes).subspan(member, 1));
  for (int member = 1; member < gloo.getSize(); ++member) pass(true, member, notes);
  return notes;
}

struct Introduction {
  uint64_t host = 0;
  uint64_t is_willing = 0;
  cpu_set_t cores{};
};

Introduction introduction_of(const SharedMemoryOptions& options) {
  Introduction own{mix_hash(neighbourhood_of_this_process(), options.host), options.is_willing};
  sched_getaffinity(0, sizeof(own.cores), &own.cores);
  return own;
}

// Waking takes tens of microseconds, which is worth spinning for, unless others need the core.
Endpoint::Duration patience_among(const std::vector<int>& neighbours,
                                  const std::vector<Introduction>& introductions) {
  cpu_set_t cores{};
  for (const int member : neighbours) CPU_OR(&cores, &cores, &introductions[member].cores);
  return std::chrono::microseconds(std::ssize(neighbours) <= CPU_COUNT(&cores) ? 2000 : 100);
}

}  // namespace

c10::intrusive_ptr<SharedMemoryBackend> SharedMemoryBackend::join(
    const c10::intrusive_ptr<c10d::Backend>& gloo, const std::vector<int>& ranks,
    const SharedMemoryOptions& options) {
  const std::vector introductions = notes_of_all(*gloo, introduction_of(options));
  std::vector<std::vector<int>> hosts;
  std::map<uint64_t, size_t> host_indices;
  for (int member = 0; member < gloo->getSize(); ++member) {
    if (introductions[member].is_willing == 0) return {};
    const auto [entry, is_new] = host_indices.try_emplace(introductions[member].host, hosts.size());
    if (is_new) hosts.emplace_back();
    hosts[entry->second].push_back(member);
  }
  if (hosts.size() == introductions.size()) return {};

  const int own = gloo->getRank();
  const std::vector<int> neighbours = hosts[host_indices[introductions[own].host]];
  const bool is_alone = neighbours.size() == 1;
  const size_t size = Board::size_for(static_cast<int>(neighbours.size()));
  std::shared_ptr<SharedSegment> segment;
  if (!is_alone && own == neighbours[0]) segment = SharedSegment::make(size);
  const std::vector addresses =
      notes_of_all(*gloo, segment ? segment->address() : SharedSegment::Address{});
  if (own != neighbours[0]) segment = SharedSegment::open(addresses[neighbours[0]], size);

  std::shared_ptr<Endpoint> endpoint;
  if (segment) {
    std::vector<int> own_ranks = neighbours;
    for (int& member : own_ranks) member = ranks[member];
    endpoint = std::make_shared<Endpoint>(segment, own_ranks,
                                          std::ranges::find(neighbours, own) - neighbours.begin(),
                                          patience_among(neighbours, introductions));
  }
  const uint8_t is_ready = is_alone || (endpoint && endpoint->is_watched()) ? 1 : 0;
  if (std::ranges::min(notes_of_all(*gloo, is_ready)) == 0) return {};
  return c10::make_intrusive<SharedMemoryBackend>(gloo, std::move(hosts), std::move(endpoint),
                                                  options.timeout);
}

}  // namespace shardwright
