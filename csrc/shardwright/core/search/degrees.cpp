#include "shardwright/core/search/degrees.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <map>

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
  if (degree > 1 && (key == "cp" || key == "ep")) {
    fail("cannot run ", item, ": this version of Shardwright has dp, fsdp, tp and pp only.");
  }
}

Request read_request(std::string text) {
  std::erase(text, ' ');
  Request request;
  std::istringstream items(text + ",");
  for (std::string item; std::getline(items, item, ',');) add_item(request, item);
  return request;
}

}  // namespace

Degrees parse_degrees(const std::string& text, int rank_count) {
  if (rank_count < 1) fail("a job needs at least one rank, not ", rank_count, ".");
  Request request = read_request(text);
  Degrees degrees;
  int* first_free = nullptr;
  int64_t product = 1;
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
  if (request.automatic && rank_count % product == 0 && first_free != nullptr) {
    *first_free = rank_count / static_cast<int>(product);
    return degrees;
  }
  Degrees suggested{1, rank_count % degrees.tp == 0 ? degrees.tp : 1};
  if (rank_count / suggested.tp % degrees.pp == 0) suggested.pp = degrees.pp;
  (degrees.fsdp > 1 ? suggested.fsdp : suggested.dp) = rank_count / suggested.tp / suggested.pp;
  fail("cannot run ", text, " on ", rank_count, rank_count == 1 ? " rank" : " ranks",
       ": the product of the degrees is ", product, ". Try ", to_string(suggested), ", or auto.");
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

std::vector<Degrees> degrees_matching(const std::string& text, int rank_count) {
  constexpr int kWidestTensor = 64;
  constexpr int kLongestPipeline = 256;
  const Degrees first = parse_degrees(text, rank_count);
  const Request request = read_request(text);
  std::vector<Degrees> all{first};
  if (!request.automatic) return all;
  const auto choices = [&](const char* key, int ranks, int most) {
    const auto given = request.degrees.find(key);
    std::vector<int> degrees;
    for (const int64_t degree : divisors_of(ranks)) {
      if (given == request.degrees.end() ? degree <= most : degree == given->second)
        degrees.push_back(static_cast<int>(degree));
    }
    return degrees;
  };
  for (const int pp : choices("pp", rank_count, kLongestPipeline)) {
    for (const int tp : choices("tp", rank_count / pp, kWidestTensor)) {
      for (const int fsdp : choices("fsdp", rank_count / pp / tp, rank_count)) {
        const Degrees degrees{rank_count / pp / tp / fsdp, tp, fsdp, pp};
        const bool is_open = !request.degrees.contains("dp");
        if (degrees != first && (is_open || degrees.dp == first.dp)) all.push_back(degrees);
      }
    }
  }
  return all;
}

std::string to_string(const Degrees& degrees) {
  std::string text;
  for (const auto& [key, degree] : {std::pair("pp", degrees.pp),
                                    {"dp", degrees.dp},
                                    {"fsdp", degrees.fsdp},
                                    {"tp", degrees.tp}}) {
    if (degree > 1) text += concatenate(text.empty() ? "" : ",", key, "=", degree);
  }
  return text.empty() ? "dp=1" : text;
}

}  // namespace shardwright
