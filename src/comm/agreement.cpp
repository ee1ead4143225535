#include "src/comm/agreement.h"

#include <fmt/core.h>

#include <algorithm>
#include <cstring>

#include "overspill/error.h"

namespace overspill::detail {
namespace {

/// How long a failed rank offers its last message. That is enough for ranks that already wait on
/// the control channel. The rest hear the cause from the heartbeats.
constexpr std::chrono::milliseconds kPartingPatience{250};

struct Header {
  std::uint64_t sequence;
  std::uint32_t unit;
  std::uint16_t label_bytes;
  Call call;
  bool last;
};

std::string encode(const Request& request, std::uint64_t sequence) {
  const Header header{sequence, request.unit, static_cast<std::uint16_t>(request.label.size()),
                      request.call, request.last};
  return std::string(reinterpret_cast<const char*>(&header), sizeof header) +
         request.label.substr(0, header.label_bytes) + request.payload;
}

Request decode(const std::string& message, std::uint64_t sequence) {
  Header header{};
  if (message.size() >= sizeof header) std::memcpy(&header, message.data(), sizeof header);
  if (message.size() < sizeof header + header.label_bytes ||
      (header.call != Call::Failed && header.sequence != sequence)) {
    return {.call = Call::Failed, .payload = "Its messages are out of step with this rank's."};
  }
  return {header.call, header.unit, header.last, message.substr(sizeof header, header.label_bytes),
          message.substr(sizeof header + header.label_bytes)};
}

std::string failure_of(std::size_t rank, const Request& request) {
  return fmt::format("Rank {} failed: {}", rank, request.payload);
}

/// Forward passes go up the units and backward passes down, so this serves the rank that is behind.
bool comes_before(const Request& a, const Request& b) {
  if (a.call != b.call) return a.call < b.call;
  if (a.call == Call::Failed) return a.last && !b.last;
  return a.call == Call::Gather ? a.unit < b.unit : a.unit > b.unit;
}

}  // namespace

Request request_for(Call call, std::size_t unit, bool last, std::string payload) {
  return {call, static_cast<std::uint32_t>(unit), last, {}, std::move(payload)};
}

std::vector<std::string> payloads_for(const Request& request, const Requests& all) {
  std::vector<std::string> payloads;
  for (const Request& other : all) {
    if (other.same_as(request)) payloads.push_back(other.payload);
  }
  return payloads;
}

Requests Agreement::exchange(const Request& mine) {
  const auto start = std::chrono::steady_clock::now();
  Requests all;
  ++sequence_;
  for (const std::string& message : control_->exchange(encode(mine, sequence_))) {
    all.push_back(decode(message, sequence_));
  }
  seconds_waited_ +=
      std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
  return all;
}

Requests Agreement::request(const Request& mine) {
  if (control_ == nullptr) return {mine};
  for (;;) {
    Requests all = exchange(mine);
    const auto chosen = std::min_element(all.begin(), all.end(), comes_before);
    const auto rank_of = [&](auto request) { return request - all.begin(); };
    if (chosen->call == Call::Failed) {
      throw RankError(failure_of(static_cast<std::size_t>(rank_of(chosen)), *chosen));
    }
    const auto odd = std::find_if(all.begin(), all.end(), [&](const Request& other) {
      return chosen->call == Call::Meet && !other.same_as(*chosen);
    });
    if (odd != all.end()) {
      throw RankError(fmt::format(
          "The ranks have diverged: rank {} is at {}, and rank {} at {}. Make these calls on "
          "every rank, in the same order and with the same arguments.",
          rank_of(chosen), chosen->label, rank_of(odd), odd->label));
    }
    if (chosen->same_as(mine)) return all;
    if (chosen->call == Call::Gather || chosen->call == Call::Reduce) server_(*chosen, all);
  }
}

std::vector<std::string> Agreement::meet(std::string label, std::string payload) {
  std::vector<std::string> payloads;
  for (Request& other : request({.label = std::move(label), .payload = std::move(payload)})) {
    payloads.push_back(std::move(other.payload));
  }
  return payloads;
}

std::string Agreement::announce_failure(const std::string& cause, bool knock_on) noexcept {
  if (control_ == nullptr) return {};
  const Request mine{.call = Call::Failed, .last = !knock_on, .payload = cause};
  const std::vector<std::string> heard = control_->part(encode(mine, 0), kPartingPatience);
  for (std::size_t rank = 0; rank < heard.size(); ++rank) {
    const Request other = decode(heard[rank], sequence_ + 1);
    if (other.call == Call::Failed && other.last) return failure_of(rank, other);
  }
  return {};
}

std::string pack_flags(const std::vector<bool>& flags) {
  std::string packed((flags.size() + 7) / 8, 0);
  for (std::size_t i = 0; i < flags.size(); ++i) {
    if (flags[i]) packed[i / 8] = static_cast<char>(packed[i / 8] | 1 << i % 8);
  }
  return packed;
}

std::vector<bool> unite_flags(std::span<const std::string> payloads, std::size_t count) {
  std::vector<bool> flags(count);
  for (const std::string& packed : payloads) {
    for (std::size_t i = 0; i < count; ++i) {
      flags[i] = flags[i] || (packed.at(i / 8) >> i % 8 & 1) != 0;
    }
  }
  return flags;
}

}  // namespace overspill::detail
