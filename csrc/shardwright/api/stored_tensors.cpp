#include "shardwright/api/stored_tensors.h"

#include <iomanip>
#include <regex>

#include "shardwright/core/error.h"

namespace shardwright::api {
namespace {

// The result, or what went wrong.
Json outcome_of(const std::function<Json()>& work) {
  try {
    return {{"result", work()}};
  } catch (const c10::DistError&) {
    throw;
  } catch (const c10::Error& error) {
    return {{"error", error.what_without_backtrace()}};
  } catch (const std::exception& error) {
    return {{"error", error.what()}};
  }
}

// A path need not be UTF-8.
std::string as_letter(const Json& json) {
  return json.dump(-1, ' ', false, Json::error_handler_t::replace);
}

}  // namespace

std::string name_of_type(at::ScalarType type) {
  static const std::map<at::ScalarType, std::string> names{
      {at::kDouble, "F64"}, {at::kFloat, "F32"}, {at::kHalf, "F16"},        {at::kBFloat16, "BF16"},
      {at::kLong, "I64"},   {at::kInt, "I32"},   {at::kShort, "I16"},       {at::kChar, "I8"},
      {at::kByte, "U8"},    {at::kBool, "BOOL"}, {at::kComplexFloat, "C64"}};
  if (!names.contains(type)) fail("a tensor of ", type, " cannot be stored");
  return names.at(type);
}

Json to_json(const Region& region) {
  Json dims = Json::array();
  for (const std::vector<Range>& ranges : region) {
    Json& dim = dims.emplace_back(Json::array());
    for (const Range& range : ranges) dim.push_back(Json::array({range.begin, range.end}));
  }
  return dims;
}

Region region_in(const Json& json) {
  Region region;
  for (const Json& dim : json) {
    std::vector<Range>& ranges = region.emplace_back();
    for (const Json& range : dim) ranges.push_back({range.at(0), range.at(1)});
  }
  return region;
}

std::string eight_digits(uint32_t checksum) {
  return concatenate(std::hex, std::setw(8), std::setfill('0'), checksum);
}

bool is_shard_name(const std::string& name) {
  static const std::regex pattern(R"(shard-[0-9a-f]{16}-[0-9]{5,}\.safetensors)");
  return std::regex_match(name, pattern);
}

Json agree(const Job& job, const std::string& use, const std::function<Json()>& work,
           const std::function<std::vector<Json>(const std::vector<Json>&)>& decide) {
  const Group& all =
      Internals::of(job)->group(shardwright::Mesh::of_shape({job.size()}).ranks(), true);
  std::vector<std::string> letters = all.collect_letters(as_letter(outcome_of(work)), use);
  if (job.rank() == 0) {
    const Json decided = outcome_of([&] {
      std::vector<Json> results;
      for (const std::string& letter : letters) {
        Json outcome = Json::parse(letter);
        if (outcome.contains("error"))
          fail(outcome["error"].get<std::string>(), " (on rank ", results.size(), ")");
        results.push_back(std::move(outcome["result"]));
      }
      return Json(decide ? decide(results) : std::vector<Json>(results.size()));
    });
    for (size_t rank = 0; rank < letters.size(); ++rank) {
      letters[rank] = as_letter(
          decided.contains("error") ? decided : Json{{"result", decided["result"][rank]}});
    }
  }
  Json answer = Json::parse(all.deal_letters(letters, use));
  if (answer.contains("error"))
    throw std::runtime_error("cannot " + use + ": " + answer["error"].get<std::string>());
  return answer["result"];
}

}  // namespace shardwright::api
