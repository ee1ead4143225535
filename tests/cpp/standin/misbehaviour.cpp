#include "tests/cpp/standin/misbehaviour.h"

#include <condition_variable>
#include <mutex>
#include <optional>

namespace overspill::standin {
namespace {

struct Script {
  Mishap mishap = Mishap::None;
  std::string call;
  int number = 0;
  int gpu = kAnyGpu;

  bool released = false;
  std::optional<int> spoiled_gpu;
  std::map<std::string, int> calls;
  int full_streams = 0;
};

struct Shared {
  std::mutex mutex;
  std::condition_variable changed;
  Script script;
};

Shared& shared() {
  static auto& only = *new Shared;  // Streams may still run while static objects are destroyed.
  return only;
}

template <typename Use>
auto with_script(const Use& use) {
  const std::lock_guard lock(shared().mutex);
  return use(shared().script);
}

}  // namespace

Misbehaviour::Misbehaviour(Mishap mishap, std::string call, int number, int gpu) {
  with_script([&](Script& script) { script = {mishap, std::move(call), number, gpu}; });
}

Misbehaviour::~Misbehaviour() {
  with_script([](Script& script) { script = {}; });
  release();
}

std::map<std::string, int> Misbehaviour::calls() const {
  return with_script([](Script& script) { return script.calls; });
}

int Misbehaviour::full_streams() const {
  return with_script([](Script& script) { return script.full_streams; });
}

void Misbehaviour::release() const {
  with_script([](Script& script) { script.released = true; });
  shared().changed.notify_all();
}

Mishap mishap_of(const char* call, int gpu) {
  return with_script([&](Script& script) {
    if (script.spoiled_gpu == gpu) return Mishap::Sticks;
    if (script.gpu != kAnyGpu && script.gpu != gpu) return Mishap::None;
    if (++script.calls[call] != script.number || script.call != call) return Mishap::None;
    if (script.mishap == Mishap::Sticks) script.spoiled_gpu = gpu;
    return script.mishap;
  });
}

bool is_spoiled(int gpu) {
  return with_script([&](Script& script) { return script.spoiled_gpu == gpu; });
}

void hang() {
  std::unique_lock lock(shared().mutex);
  shared().changed.wait(lock, [] { return shared().script.released; });
}

void note_full_stream() {
  with_script([](Script& script) { ++script.full_streams; });
}

}  // namespace overspill::standin
