#include "src/settings/json.h"

#include <fmt/core.h>

#include <charconv>
#include <cmath>
#include <fstream>
#include <set>

#include "overspill/error.h"
#include "src/settings/encoding.h"
#include "src/settings/names.h"

namespace overspill::detail {
namespace {

/// Refuses deep nesting before anything recursive sees it, and keys that would hide each other.
class Inspector final : public nlohmann::json_sax<Json> {
 public:
  bool start_object(std::size_t) override { return enter(); }
  bool start_array(std::size_t) override { return enter(); }
  bool end_object() override { return leave(); }
  bool end_array() override { return leave(); }

  bool key(string_t& name) override {
    if (keys_.back().insert(name).second) return true;
    throw Error(fmt::format("it has the key '{:.80}' twice", name));
  }

  bool parse_error(std::size_t, const std::string&, const Json::exception& error) override {
    std::string cause = error.what();
    cause = cause.substr(0, cause.find("; last read"));
    throw Error(fmt::format("it is not JSON ({:.200})", cause.substr(cause.find("] ") + 2)));
  }

  bool null() override { return true; }
  bool boolean(bool) override { return true; }
  bool number_integer(number_integer_t) override { return true; }
  bool number_unsigned(number_unsigned_t) override { return true; }
  bool number_float(number_float_t, const string_t&) override { return true; }
  bool string(string_t&) override { return true; }
  bool binary(binary_t&) override { return true; }

 private:
  bool enter() {
    keys_.emplace_back();
    if (std::ssize(keys_) <= kDeepestNesting) return true;
    throw Error(fmt::format("it is nested more than {} deep", kDeepestNesting));
  }

  bool leave() {
    keys_.pop_back();
    return true;
  }

  std::vector<std::set<std::string>> keys_;
};

void require_at_most(std::uint64_t bytes, std::size_t longest) {
  if (bytes > longest) throw Error(fmt::format("it is longer than {} bytes", longest));
}

}  // namespace

Json parse_json(std::string_view text, std::size_t longest) {
  require_at_most(text.size(), longest);
  const std::string plain = as_utf8(text);
  // The parser would take a zero byte for the end.
  if (plain.find('\0') != std::string::npos) throw Error("it is not JSON (it has a zero byte)");
  Inspector inspector;
  Json::sax_parse(plain, &inspector, Json::input_format_t::json, true, true);
  return Json::parse(plain, nullptr, true, true);
}

Json parse_object(std::string_view text, std::string_view what) {
  try {
    const Json parsed = parse_json(text, kLongestSettings);
    if (!parsed.is_object()) throw Error("it must be a JSON object, with keys and values");
    Json object = Json::object();
    for (const auto& [key, value] : parsed.items()) {
      if (object.emplace(folded(key), value).second) continue;
      throw Error(fmt::format("it has the key '{:.80}' twice", folded(key)));
    }
    return object;
  } catch (const Error& error) {
    throw ConfigError(fmt::format("{} cannot be read: {}.", what, error.what()));
  }
}

std::string read_small_file(const std::filesystem::path& path, std::size_t longest) {
  std::error_code error;
  const std::uint64_t bytes = std::filesystem::file_size(path, error);
  if (error) throw Error(error.message());
  require_at_most(bytes, longest);
  std::string text(bytes, 0);
  if (!std::ifstream(path, std::ios::binary).read(text.data(), std::ssize(text))) {
    throw Error(std::generic_category().message(errno));
  }
  return text;
}

std::uint64_t count_in(const Json& value) {
  if (!value.is_number_unsigned() || value.get<std::uint64_t>() >> 62U != 0) {
    throw Error("a size in it is not a whole number, or is absurd");
  }
  return value.get<std::uint64_t>();
}

std::optional<double> number_in(const Json& value) {
  const std::string text = folded(text_of(value));
  double number = 0;
  const auto [rest, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  const bool whole = error == std::errc{} && rest == text.data() + text.size();
  return whole && std::isfinite(number) ? std::optional(number) : std::nullopt;
}

std::string text_of(const Json& value) {
  return value.is_string() ? value.get<std::string>() : value.dump();
}

}  // namespace overspill::detail
