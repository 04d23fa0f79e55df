#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace shardwright {

// A JSON value that is printed as it was read. Checkpoints hold Python's values, such as 2**80 and
// "\ud800", under a checksum of their text, and JSON libraries round the first and refuse the
// second. So a number keeps its spelling, and members keep their order.
//
// Asking a value for what it does not have throws an Error.
class Json {
 public:
  using List = std::vector<Json>;
  using Members = std::vector<std::pair<std::string, Json>>;

  Json() = default;
  Json(int64_t number) : text_(std::to_string(number)) {}
  Json(std::string text) : kind_(Kind::kString), text_(std::move(text)) {}
  static Json list(List items = {});
  static Json object(Members members = {});
  template <typename Values>
  static Json list_of(const Values& values) {
    return list(List(values.begin(), values.end()));
  }

  static Json parse(std::string_view text);
  // Prints it in ASCII without spaces, as Python's json module does.
  std::string dump() const;
  // The start of that, for a message.
  std::string excerpt() const { return dump().substr(0, 80); }

  bool is_list() const { return kind_ == Kind::kList; }
  bool is_object() const { return kind_ == Kind::kObject; }
  // Reads an integer from 0 to `most`.
  int64_t count(int64_t most = INT64_MAX / 2) const;
  std::vector<int64_t> counts() const;
  const std::string& string() const;
  const List& items() const;
  const Members& members() const;
  const Json& item(size_t index) const;
  const Json& member(std::string_view key) const;
  // Returns null unless it is an object with this key. It takes linear time.
  const Json* find(std::string_view key) const;

  bool operator==(const Json& other) const;

 private:
  enum class Kind : uint8_t { kLiteral, kString, kList, kObject };
  class Parser;

  void expect(Kind kind, const char* name) const;
  void append_to(std::string& text) const;

  Kind kind_ = Kind::kLiteral;
  // A string is in UTF-8, in which a lone surrogate is spelt like any other code point.
  std::string text_ = "null";
  List items_;
  Members members_;
};

}  // namespace shardwright
