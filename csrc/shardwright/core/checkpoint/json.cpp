#include "shardwright/core/checkpoint/json.h"

#include <algorithm>
#include <array>
#include <bit>
#include <charconv>
#include <cstdio>

#include "shardwright/core/error.h"

namespace shardwright {
namespace {

constexpr std::string_view kEscapedCharacters = "\"\\\b\f\n\r\t/";
constexpr std::string_view kEscapeLetters = "\"\\bfnrt/";
constexpr int kMostJsonDepth = 1000;

void append_utf8(std::string& text, uint32_t code) {
  constexpr std::array<uint32_t, 4> kLeads{0, 0xC0, 0xE0, 0xF0};
  uint32_t rest = (code >= 0x80 ? 1 : 0) + (code >= 0x800 ? 1 : 0) + (code >= 0x10000 ? 1 : 0);
  text += static_cast<char>(kLeads[rest] | code >> (6 * rest));
  while (rest-- > 0) text += static_cast<char>(0x80U | (code >> (6 * rest) & 0x3FU));
}

uint32_t take_utf8(std::string_view& text) {
  const auto lead = static_cast<uint8_t>(text[0]);
  const size_t ones = std::countl_one(lead);
  if (ones == 1 || ones > std::min<size_t>(4, text.size())) fail("a text is not UTF-8");
  uint32_t code = lead & 0x7FU >> ones;
  for (size_t index = 1; index < ones; ++index) {
    const auto next = static_cast<uint8_t>(text[index]);
    if (std::countl_one(next) != 1) fail("a text is not UTF-8");
    code = code << 6U | (next & 0x3FU);
  }
  text.remove_prefix(std::max<size_t>(ones, 1));
  return code;
}

void append_json_string(std::string& text, std::string_view rest) {
  const auto append_unit = [&](uint32_t unit) {
    std::array<char, 12> escape{};
    std::snprintf(escape.data(), escape.size(), "\\u%04x", unit);
    text += escape.data();
  };
  text += '"';
  while (!rest.empty()) {
    const char first = rest[0];
    const uint32_t code = take_utf8(rest);
    if (code >= ' ' && code <= '~' && first != '"' && first != '\\') {
      text += first;
    } else if (const size_t index = kEscapedCharacters.find(first); index != std::string::npos) {
      text += {'\\', kEscapeLetters[index]};
    } else if (code < 0x10000) {
      append_unit(code);
    } else {
      append_unit(0xD800 + ((code - 0x10000) >> 10U));
      append_unit(0xDC00 + (code & 0x3FFU));
    }
  }
  text += '"';
}

}  // namespace

class Json::Parser {
 public:
  explicit Parser(std::string_view text) : rest_(text), size_(text.size()) {}

  Json document() {
    Json result = value(0);
    skip_spaces();
    if (!rest_.empty()) refuse();
    return result;
  }

 private:
  [[noreturn]] void refuse() const { fail("it is not JSON at byte ", size_ - rest_.size()); }

  std::string_view take_until(size_t end) {
    const std::string_view taken = rest_.substr(0, end);
    rest_.remove_prefix(taken.size());
    return taken;
  }
  void skip_spaces() { take_until(rest_.find_first_not_of(" \n\r\t")); }
  bool take(std::string_view word) {
    return rest_.starts_with(word) && !take_until(word.size()).empty();
  }
  bool take_token(std::string_view word) {
    skip_spaces();
    return take(word);
  }
  void expect_token(std::string_view word) {
    if (!take_token(word)) refuse();
  }

  uint32_t code_unit() {
    uint32_t unit = 0;
    const char* const end = rest_.data() + std::min<size_t>(4, rest_.size());
    if (take_until(std::from_chars(rest_.begin(), end, unit, 16).ptr - rest_.data()).size() != 4)
      refuse();
    return unit;
  }

  uint32_t escaped_code_point() {
    const uint32_t high = code_unit();
    const std::string_view after = rest_;
    if (high >> 10U == 0xD800 >> 10U && take("\\u")) {
      const uint32_t low = code_unit();
      if (low >> 10U == 0xDC00 >> 10U) return 0x10000 + ((high & 0x3FFU) << 10U) + (low & 0x3FFU);
    }
    rest_ = after;
    return high;
  }

  std::string string() {
    expect_token("\"");
    for (std::string text;;) {
      text += take_until(rest_.find_first_of("\"\\"));
      if (take("\"")) return text;
      if (take("\\u")) {
        append_utf8(text, escaped_code_point());
        continue;
      }
      if (rest_.size() < 2 || kEscapeLetters.find(rest_[1]) == std::string::npos) refuse();
      text += kEscapedCharacters[kEscapeLetters.find(take_until(2)[1])];
    }
  }

  template <typename ReadEntry>
  void entries_until(std::string_view end, const ReadEntry& read_entry) {
    if (take_token(end)) return;
    read_entry();
    while (take_token(",")) read_entry();
    expect_token(end);
  }

  Json value(int depth) {
    if (depth > kMostJsonDepth) fail("its values are nested too deeply");
    Json result;
    if (take_token("[")) {
      result.kind_ = Kind::kList;
      entries_until("]", [&] { result.items_.push_back(value(depth + 1)); });
    } else if (take("{")) {
      result.kind_ = Kind::kObject;
      entries_until("}", [&] {
        std::string key = string();
        expect_token(":");
        result.members_.emplace_back(std::move(key), value(depth + 1));
      });
    } else if (rest_.starts_with('"')) {
      result = string();
    } else if (take("true")) {
      result.text_ = "true";
    } else if (take("false")) {
      result.text_ = "false";
    } else if (!take("null")) {
      result.text_ = take_until(rest_.find_first_not_of("0123456789+-.eE"));
      if (result.text_.empty()) refuse();
    }
    return result;
  }

  std::string_view rest_;
  size_t size_;
};

Json Json::list(List items) {
  Json result;
  result.kind_ = Kind::kList;
  result.items_ = std::move(items);
  return result;
}

Json Json::object(Members members) {
  Json result;
  result.kind_ = Kind::kObject;
  result.members_ = std::move(members);
  return result;
}

Json Json::parse(std::string_view text) { return Parser(text).document(); }

std::string Json::dump() const {
  std::string text;
  append_to(text);
  return text;
}

void Json::append_to(std::string& text) const {
  if (kind_ == Kind::kLiteral) text += text_;
  if (kind_ == Kind::kString) append_json_string(text, text_);
  if (!is_list() && !is_object()) return;
  text += is_list() ? '[' : '{';
  for (const Json& entry : items_) {
    entry.append_to(text);
    text += ',';
  }
  for (const auto& [key, entry] : members_) {
    append_json_string(text, key);
    text += ':';
    entry.append_to(text);
    text += ',';
  }
  if (text.back() == ',') text.pop_back();
  text += is_list() ? ']' : '}';
}

void Json::expect(Kind kind, const char* name) const {
  if (kind_ != kind) fail(excerpt(), " is not ", name);
}

int64_t Json::count(int64_t most) const {
  expect(Kind::kLiteral, "a size");
  int64_t number = -1;
  const char* const end = text_.data() + text_.size();
  if (std::from_chars(text_.data(), end, number).ptr != end || number < 0 || number > most)
    fail(excerpt(), " is not a size from 0 to ", most);
  return number;
}

std::vector<int64_t> Json::counts() const {
  std::vector<int64_t> numbers;
  for (const Json& entry : items()) numbers.push_back(entry.count());
  return numbers;
}

const std::string& Json::string() const {
  expect(Kind::kString, "a string");
  return text_;
}

const Json::List& Json::items() const {
  expect(Kind::kList, "a list");
  return items_;
}

const Json::Members& Json::members() const {
  expect(Kind::kObject, "an object");
  return members_;
}

const Json& Json::item(size_t index) const {
  if (index >= items().size()) fail(excerpt(), " has no entry ", index);
  return items_[index];
}

const Json& Json::member(std::string_view key) const {
  const Json* const found = find(key);
  if (found == nullptr) fail(excerpt(), " has no \"", key, "\"");
  return *found;
}

const Json* Json::find(std::string_view key) const {
  const auto found = std::ranges::find(members_, key, &Members::value_type::first);
  return found == members_.end() ? nullptr : &found->second;
}

bool Json::operator==(const Json& other) const {
  return kind_ == other.kind_ && text_ == other.text_ && items_ == other.items_ &&
         members_ == other.members_;
}

}  // namespace shardwright
