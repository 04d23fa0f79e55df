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
  if (degree > 1 && key != "dp" && key != "tp") {
    fail("cannot run ", item, ": this version of Shardwright has dp and tp only.");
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
  const bool dp_given = request.degrees.contains("dp");
  const bool tp_given = request.degrees.contains("tp");
  Degrees degrees{dp_given ? request.degrees["dp"] : 1, tp_given ? request.degrees["tp"] : 1};
  const int64_t product = int64_t{degrees.dp} * degrees.tp;
  if (product == rank_count) return degrees;
  if (request.automatic && rank_count % product == 0 && !(dp_given && tp_given)) {
    (dp_given ? degrees.tp : degrees.dp) = rank_count / static_cast<int>(product);
    return degrees;
  }
  Degrees suggested{rank_count, 1};
  if (rank_count % degrees.tp == 0) suggested = {rank_count / degrees.tp, degrees.tp};
  fail("cannot run ", text, " on ", rank_count, rank_count == 1 ? " rank" : " ranks",
       ": the product of the degrees is ", product, ". Try ", to_string(suggested), ", or auto.");
}

std::string to_string(const Degrees& degrees) {
  if (degrees.tp == 1) return concatenate("dp=", degrees.dp);
  if (degrees.dp == 1) return concatenate("tp=", degrees.tp);
  return concatenate("dp=", degrees.dp, ",tp=", degrees.tp);
}

}  // namespace shardwright
