#include "shardwright/core/search/degrees.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <map>
#include <numeric>

#include "shardwright/core/error.h"

namespace shardwright {
namespace {

constexpr std::array kKeys{"dp", "fsdp", "tp", "pp", "cp", "ep"};

struct Request {
  bool automatic = false;
  std::map<std::string, int> degrees;
};

void add_item(Request& request, const std::string& item) {
  if (item == "auto") {
    request.automatic = true;
    return;
  }
  const size_t equals = item.find('=');
  const std::string key = item.substr(0, equals);
  if (equals == std::string::npos || std::ranges::find(kKeys, key) == kKeys.end()) {
    fail("cannot read '", item,
         "' as a degree of parallelism. Write, for example, dp=2,tp=2 or auto.");
  }
  int degree = 0;
  const char* const end = item.data() + item.size();
  const auto parsed = std::from_chars(item.data() + equals + 1, end, degree);
  if (parsed.ec != std::errc() || parsed.ptr != end || degree < 1) {
    fail("the degree in '", item, "' must be a positive whole number.");
  }
  if (!request.degrees.emplace(key, degree).second) fail(key, " is given twice.");
}

Request read_request(std::string text) {
  std::erase(text, ' ');
  Request request;
  std::istringstream items(text + ",");
  for (std::string item; std::getline(items, item, ',');) add_item(request, item);
  return request;
}

// It may be one that ep does not divide.
Degrees first_degrees(const std::string& text, int rank_count) {
  if (rank_count < 1) fail("a job needs at least one rank, not ", rank_count, ".");
  Request request = read_request(text);
  Degrees degrees;
  int* first_free = nullptr;
  for (const auto& [key, degree] : {std::pair("cp", &degrees.cp), {"ep", &degrees.ep}}) {
    if (request.degrees.contains(key)) *degree = request.degrees[key];
  }
  int64_t product = degrees.cp;
  for (const auto& [key, degree] : {std::pair("pp", &degrees.pp),
                                    {"fsdp", &degrees.fsdp},
                                    {"tp", &degrees.tp},
                                    {"dp", &degrees.dp}}) {
    if (request.degrees.contains(key)) {
      *degree = request.degrees[key];
    } else {
      first_free = degree;
    }
    product = std::min<int64_t>(product * *degree, INT32_MAX);
  }
  if (product == rank_count) return degrees;
  if (first_free == nullptr && !request.degrees.contains("cp")) first_free = &degrees.cp;
  if (request.automatic && rank_count % product == 0 && first_free != nullptr) {
    *first_free = rank_count / static_cast<int>(product);
    return degrees;
  }
  Degrees suggested{1, rank_count % degrees.tp == 0 ? degrees.tp : 1};
  if (rank_count / suggested.tp % degrees.pp == 0) suggested.pp = degrees.pp;
  const int rest = rank_count / suggested.tp / suggested.pp;
  if (rest % degrees.cp == 0) suggested.cp = degrees.cp;
  if (rest % degrees.ep == 0) suggested.ep = degrees.ep;
  (degrees.fsdp > 1 ? suggested.fsdp : suggested.dp) = rest / suggested.cp;
  fail("cannot run ", text, " on ", rank_count, rank_count == 1 ? " rank" : " ranks",
       ": the product of the degrees", degrees.ep > 1 ? " other than ep" : "", " is ", product,
       ". Try ", to_string(suggested), ", or auto.");
}

}  // namespace

Parts Degrees::expert_parts() const {
  const int of_cp = std::gcd(ep, cp);
  const int of_fsdp = std::gcd(ep / of_cp, fsdp);
  return simplified({{0, ep / of_cp / of_fsdp, shard_count()}, {0, of_fsdp, cp}, {0, of_cp, 1}});
}

std::vector<int64_t> divisors_of(int64_t number) {
  std::vector<int64_t> divisors;
  for (int64_t divisor = 1; divisor * divisor <= number; ++divisor) {
    if (number % divisor == 0) divisors.push_back(divisor);
    if (number % divisor == 0 && divisor * divisor < number) divisors.push_back(number / divisor);
  }
  std::ranges::sort(divisors);
  return divisors;
}

// The divisors of `ranks` that a degree may be: the one that is given, or all up to `most`.
static std::vector<int> choices_for(const Request& request, const char* key, int ranks, int most) {
  const auto given = request.degrees.find(key);
  std::vector<int> degrees;
  for (const int64_t degree : divisors_of(ranks)) {
    if (given == request.degrees.end() ? degree <= most : degree == given->second)
      degrees.push_back(static_cast<int>(degree));
  }
  return degrees;
}

std::vector<Degrees> degrees_matching(const std::string& text, int rank_count,
                                      const OpenDegrees& open) {
  constexpr int kWidestTensor = 64;
  constexpr int kLongestPipeline = 256;
  const Degrees first = first_degrees(text, rank_count);
  const Request request = read_request(text);
  const auto choices = [&](const char* key, int ranks, int most) {
    return choices_for(request, key, ranks, most);
  };
  std::vector<Degrees> all;
  if (first.dp * first.shard_count() % first.ep == 0) all.push_back(first);
  const auto add_replicas = [&](int pp, int tp, int cp) {
    const int replicas = rank_count / pp / tp / cp;
    for (const int fsdp : choices("fsdp", replicas, rank_count)) {
      if (request.degrees.contains("dp") && replicas / fsdp != first.dp) continue;
      for (const int ep : choices("ep", replicas * cp, open.most_ep)) {
        const Degrees degrees{replicas / fsdp, tp, fsdp, pp, cp, ep};
        if (degrees != first) all.push_back(degrees);
      }
    }
  };
  for (const int pp : choices("pp", request.automatic ? rank_count : 0, kLongestPipeline)) {
    for (const int tp : choices("tp", rank_count / pp, kWidestTensor)) {
      for (const int cp : choices("cp", rank_count / pp / tp, open.most_cp))
        add_replicas(pp, tp, cp);
    }
  }
  if (all.empty()) {
    fail("cannot run ", text,
         ": experts are dealt out among the ranks of dp, fsdp and cp, so ep=", first.ep,
         " must divide their product, which is ", first.dp * first.shard_count(), ".");
  }
  return all;
}

std::string to_string(const Degrees& degrees) {
  std::string text;
  for (const auto& [key, degree] : {std::pair("pp", degrees.pp),
                                    {"dp", degrees.dp},
                                    {"fsdp", degrees.fsdp},
                                    {"cp", degrees.cp},
                                    {"tp", degrees.tp},
                                    {"ep", degrees.ep}}) {
    if (degree > 1) text += concatenate(text.empty() ? "" : ",", key, "=", degree);
  }
  return text.empty() ? "dp=1" : text;
}

}  // namespace shardwright
