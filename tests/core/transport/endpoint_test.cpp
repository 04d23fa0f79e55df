#include "shardwright/core/transport/endpoint.h"

#include <gtest/gtest.h>
#include <sys/stat.h>
#include <sys/wait.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <csignal>
#include <latch>
#include <map>
#include <numeric>
#include <random>

namespace shardwright {
namespace {

using namespace std::chrono_literals;

constexpr auto kLongEnough = 60s;

std::unique_ptr<Endpoint> endpoint_on(const std::shared_ptr<SharedSegment>& segment, int count,
                                      int own) {
  std::vector<int> ranks(count);
  std::iota(ranks.begin(), ranks.end(), 10);
  return std::make_unique<Endpoint>(segment, ranks, own, 50us);
}

// Members as threads on one mapping, in which ThreadSanitizer can follow them.
void on_members(int count, const std::function<void(Endpoint&, int)>& run) {
  const std::shared_ptr segment = SharedSegment::make(Board::size_for(count));
  ASSERT_NE(segment, nullptr);
  std::vector<std::jthread> threads;
  threads.reserve(count);
  for (int own = 0; own < count; ++own)
    threads.emplace_back([&, own] { run(*endpoint_on(segment, count, own), own); });
}

std::string failure_of(const std::function<void()>& call) {
  try {
    call();
  } catch (const TransportError& error) {
    return error.what();
  }
  return "no failure";
}

// Of such different sizes that another order of adding gives other bits.
std::vector<float> terms_of(int member, size_t count) {
  std::mt19937 random(member);
  std::vector<float> terms(count);
  for (float& term : terms)
    term = std::ldexp(std::uniform_real_distribution(-1.F, 1.F)(random),
                      static_cast<int>(random() % 20));
  return terms;
}

std::vector<float> sum_in_order(int members, size_t count) {
  std::vector<float> total = terms_of(0, count);
  for (int member = 1; member < members; ++member)
    std::ranges::transform(total, terms_of(member, count), total.begin(), std::plus());
  return total;
}

template <typename Value>
SumRequest in_place(Element element, std::vector<Value>& values) {
  std::byte* data = std::as_writable_bytes(std::span(values)).data();
  return {element, data, std::ssize(values), {}, data};
}

TEST(SharedMemory, SumsInTheOrderOfTheMembers) {
  for (const int members : {2, 3, 5}) {
    on_members(members, [&](Endpoint& endpoint, int own) {
      for (const size_t count : {0, 1, 17, 4096, 40'001, 300'007}) {
        std::vector<float> values = terms_of(own, count);
        endpoint.wait(*endpoint.sum(in_place(Element::kFloat, values)), kLongEnough);
        EXPECT_TRUE(values == sum_in_order(members, count)) << members << " members, " << count;
      }
    });
  }
}

TEST(SharedMemory, ScattersUnevenPiecesAndLeavesItsInput) {
  const std::vector<Range> pieces{{100'000, 100'003}, {5, 5}, {0, 100'000}};
  on_members(3, [&](Endpoint& endpoint, int own) {
    std::vector<float> values = terms_of(own, 100'003);
    std::vector<float> piece(pieces[own].size());
    SumRequest request = in_place(Element::kFloat, values);
    request.pieces = pieces;
    request.output = in_place(Element::kFloat, piece).output;
    endpoint.wait(*endpoint.sum(request), kLongEnough);
    const std::vector<float> total = sum_in_order(3, values.size());
    EXPECT_TRUE(
        std::ranges::equal(piece, std::span(total).subspan(pieces[own].begin, piece.size())));
    EXPECT_TRUE(values == terms_of(own, values.size()));
  });
}

TEST(SharedMemory, SumsStretchesOfEitherWidthOntoAnOutput) {
  constexpr int64_t kCount = 90'000;
  const std::vector<Range> pieces{{0, 40'001}, {40'001, 40'001}, {40'001, kCount}};
  // The first member has gaps, the second has nothing, and the third has one buffer.
  constexpr Range kNarrow{7, 50'000};
  constexpr Range kWide{50'003, kCount - 2};
  const std::vector<float> first = terms_of(0, kCount);
  std::vector<uint16_t> narrow;
  std::vector<float> total = terms_of(2, kCount);
  for (int64_t at = kNarrow.begin; at < kNarrow.end; ++at) {
    narrow.push_back(std::bit_cast<uint32_t>(first[at]) >> 16U);
    total[at] += std::bit_cast<float>(uint32_t{narrow.back()} << 16U);
  }
  for (int64_t at = kWide.begin; at < kWide.end; ++at) total[at] += first[at];
  on_members(3, [&](Endpoint& endpoint, int own) {
    std::vector<float> values = terms_of(own, kCount);
    std::vector<float> piece(pieces[own].size(), 0.25F);
    SumRequest request = in_place(Element::kFloat, values);
    if (own == 0) {
      request.stretches = {{kNarrow, std::as_bytes(std::span(narrow)).data(), true},
                           {kWide, request.input + kWide.begin * sizeof(float)}};
    }
    if (own < 2) request.input = nullptr;
    request.pieces = pieces;
    request.output = in_place(Element::kFloat, piece).output;
    request.adds_to_output = true;
    endpoint.wait(*endpoint.sum(request), kLongEnough);
    EXPECT_TRUE(std::ranges::equal(piece, std::span(total).subspan(pieces[own].begin, piece.size()),
                                   [](float got, float sum) { return got == sum + 0.25F; }));
  });
}

TEST(SharedMemory, WidensASumOfBFloat16) {
  constexpr int64_t kCount = 150'000;
  const std::vector<Range> pieces{{0, 70'001}, {70'001, kCount}};
  on_members(2, [&](Endpoint& endpoint, int own) {
    const auto bits = static_cast<uint16_t>(std::bit_cast<uint32_t>(own == 0 ? 1.5F : 2.0F) >> 16U);
    std::vector<uint16_t> values(kCount, bits);
    std::vector<float> piece(pieces[own].size(), 0.001F);
    SumRequest request = in_place(Element::kBFloat16, values);
    request.pieces = pieces;
    request.output = in_place(Element::kFloat, piece).output;
    request.widens_output = true;
    for (const bool adds : {true, false}) {
      request.adds_to_output = adds;
      endpoint.wait(*endpoint.sum(request), kLongEnough);
      EXPECT_EQ(std::ranges::count(piece, adds ? 3.5F + 0.001F : 3.5F), std::ssize(piece));
    }
  });
}

TEST(SharedMemory, RoundsBFloat16Once) {
  const auto brain = [](float value) {
    return static_cast<uint16_t>(std::bit_cast<uint32_t>(value) >> 16U);
  };
  on_members(3, [&](Endpoint& endpoint, int own) {
    // bf16 steps by 2 here, so 256 + 1 is 256 in it. Ties go to the even neighbour.
    std::vector<uint16_t> values{brain(own == 0 ? 256 : 1), brain(own == 0 ? 258 : 0.5),
                                 brain(own == 0 ? 256 : 0.5), brain(own == 1 ? NAN : 1)};
    endpoint.wait(*endpoint.sum(in_place(Element::kBFloat16, values)), kLongEnough);
    EXPECT_EQ(values, (std::vector{brain(258), brain(260), brain(256), brain(NAN)}));
  });
}

TEST(SharedMemory, MatchesMessagesByTagAndThenByOrder) {
  constexpr int kMembers = 3;
  constexpr int kMessages = 40;
  const auto message = [](int from, int to, int index) {
    constexpr std::array kCounts{0, 1, 15, 16'368, 70'001};
    return terms_of((from * kMembers + to) * kMessages + index, kCounts[(index / 3 + to) % 5]);
  };
  on_members(kMembers, [&](Endpoint& endpoint, int own) {
    std::deque<std::vector<float>> sent;
    std::map<std::pair<int, int>, std::vector<float>> received;
    std::vector<Ticket> tickets;
    for (const int peer : {(own + 1) % kMembers, (own + 2) % kMembers}) {
      for (int index = 0; index < kMessages; ++index) {
        const std::span data(sent.emplace_back(message(own, peer, index)));
        tickets.push_back(endpoint.send(peer, std::as_bytes(data), index % 3));
      }
      for (const int tag : {2, 0, 1}) {
        for (int index = tag; index < kMessages; index += 3) {
          std::vector<float>& buffer = received[{peer, index}];
          buffer.resize(message(peer, own, index).size());
          tickets.push_back(endpoint.receive(peer, std::as_writable_bytes(std::span(buffer)), tag));
        }
      }
    }
    std::mt19937 random(own);
    std::shuffle(tickets.begin(), tickets.end(), random);
    for (const Ticket& ticket : tickets) endpoint.wait(*ticket, kLongEnough);
    for (const auto& [key, buffer] : received)
      EXPECT_TRUE(buffer == message(key.first, own, key.second));
  });
}

TEST(SharedMemory, AMemberThatComputesDoesNotHoldUpTheOthers) {
  constexpr size_t kCount = 1'000'000;
  std::latch is_first_done(1);
  on_members(3, [&](Endpoint& endpoint, int own) {
    std::vector<float> values = terms_of(own, kCount);
    const Ticket ticket = endpoint.sum(in_place(Element::kFloat, values));
    if (own > 0) is_first_done.wait();
    endpoint.wait(*ticket, kLongEnough);
    if (own == 0) is_first_done.count_down();
    EXPECT_TRUE(values == sum_in_order(3, kCount));
  });
}

TEST(SharedMemory, SeveralThreadsShareAnEndpoint) {
  on_members(2, [](Endpoint& endpoint, int own) {
    const auto swap_numbers = [&](int tag) {
      for (int turn = 0; turn < 300; ++turn) {
        const std::array sent{turn, tag, own};
        std::array<int, 3> received{};
        const Ticket send = endpoint.send(1 - own, std::as_bytes(std::span(sent)), tag);
        endpoint.wait(*endpoint.receive(1 - own, std::as_writable_bytes(std::span(received)), tag),
                      kLongEnough);
        endpoint.wait(*send, kLongEnough);
        EXPECT_EQ(received, (std::array{turn, tag, 1 - own}));
      }
    };
    const std::jthread other(swap_numbers, 1);
    swap_numbers(2);
  });
}

TEST(SharedMemory, DifferentCallsFailOnAllMembers) {
  on_members(3, [](Endpoint& endpoint, int own) {
    std::vector<float> values(own == 1 ? 9 : 8);
    const std::string failure = failure_of(
        [&] { endpoint.wait(*endpoint.sum(in_place(Element::kFloat, values)), kLongEnough); });
    EXPECT_EQ(failure, "another rank is in a different sum");
    EXPECT_EQ(failure_of([&] { endpoint.send((own + 1) % 3, {}, 0); }), failure);
  });
  on_members(2, [](Endpoint& endpoint, int own) {
    std::vector<std::byte> data(8 + own);
    EXPECT_EQ(failure_of([&] {
                endpoint.wait(own == 0 ? *endpoint.send(1, data, 0) : *endpoint.receive(0, data, 0),
                              kLongEnough);
              }),
              own == 0 ? "a message has 8 bytes, and its receiver expects 9"
                       : "rank 10 has left the group");
  });
}

TEST(SharedMemory, ATimeOutNamesThoseThatDidNotCome) {
  const std::shared_ptr segment = SharedSegment::make(Board::size_for(3));
  const auto first = endpoint_on(segment, 3, 0);
  const auto second = endpoint_on(segment, 3, 1);
  std::vector<float> values(4);
  second->sum(in_place(Element::kFloat, values));
  EXPECT_EQ(failure_of([&] { first->wait(*first->sum(in_place(Element::kFloat, values)), 20ms); }),
            "Timed out waiting 20ms for ranks [12]");
  second->close();
}

// Apart from the others, because ThreadSanitizer cannot follow a fork.
TEST(SharedMemoryProcesses, AKilledPeerIsNoticedAfterItsLastMessage) {
  const std::shared_ptr segment = SharedSegment::make(Board::size_for(2));
  const SharedSegment::Address address = segment->address();
  std::array<std::byte, 1> data{std::byte{7}};
  const pid_t child = fork();
  if (child == 0) {
    const auto endpoint = endpoint_on(SharedSegment::open(address, Board::size_for(2)), 2, 1);
    endpoint->wait(*endpoint->send(0, data, 0), kLongEnough);
    raise(SIGKILL);
  }
  data = {};
  const auto endpoint = endpoint_on(segment, 2, 0);
  endpoint->wait(*endpoint->receive(1, data, 0), kLongEnough);
  EXPECT_EQ(data[0], std::byte{7});
  EXPECT_EQ(failure_of([&] { endpoint->wait(*endpoint->receive(1, data, 0), kLongEnough); }),
            "the process of rank 11 has ended");
  waitpid(child, nullptr, 0);
}

TEST(SharedMemoryProcesses, ASegmentIsPrivateAndHasNoName) {
  const auto segment = SharedSegment::make(4096);
  SharedSegment::Address address = segment->address();
  struct stat status{};
  ASSERT_EQ(fstat(address.descriptor, &status), 0);
  EXPECT_EQ(status.st_mode & ALLPERMS, S_IRUSR | S_IWUSR);
  EXPECT_EQ(status.st_nlink, 0);
  EXPECT_NE(SharedSegment::open(address, 4096), nullptr);
  EXPECT_EQ(SharedSegment::open(address, 8192), nullptr);
  ++address.token;
  EXPECT_EQ(SharedSegment::open(address, 4096), nullptr);
}

}  // namespace
}  // namespace shardwright
